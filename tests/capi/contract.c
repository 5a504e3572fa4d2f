/* Checks of libibverbs' and librdmacm's contracts, on the first device. The argument is a GID index. */
#include <err.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <rdma/rdma_cma.h>
#include <rdma/rsocket.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
	do {                                                                                       \
		if (!(condition))                                                                  \
			err(1, "line %d: %s", __LINE__, #condition);                               \
	} while (0)

enum { DEPTH = 16, THREADS = 4, WRITES = 200, PAUSE_US = 50000 };

static int gid_index;

/* A queue pair that is connected to itself. */
static struct {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char bytes[64];
} s;

static void move_to(enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr to = {
		.qp_state = state, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.path_mtu = IBV_MTU_1024, .dest_qp_num = s.qp->qp_num, .en_sqd_async_notify = 1,
		.rq_psn = 0xff000001, .sq_psn = 0xee000001, .timeout = 20, .retry_cnt = 7,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = gid_index, .hop_limit = 1 } },
	};

	CHECK(!ibv_query_gid(s.context, 1, gid_index, &to.ah_attr.grh.dgid));
	CHECK(!ibv_modify_qp(s.qp, &to, IBV_QP_STATE | mask) && s.qp->state == state);
}

static void add_queue_pair(void)
{
	struct ibv_qp_init_attr_ex init = {
		.send_cq = s.cq, .recv_cq = s.cq, .cap = { DEPTH, DEPTH, 1, 1, 8 },
		.qp_type = IBV_QPT_RC, .sq_sig_all = 1, .pd = s.pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE,
	};

	CHECK(s.qp = ibv_create_qp_ex(s.context, &init));
	move_to(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	move_to(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
	move_to(IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
				     IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
}

static void set_up(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	CHECK(devices && (s.context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	CHECK((s.pd = ibv_alloc_pd(s.context)) && (s.channel = ibv_create_comp_channel(s.context)));
	CHECK(s.cq = ibv_create_cq(s.context, THREADS * WRITES, &s, s.channel, 0));
	memset(s.bytes, 0, sizeof(s.bytes));
	CHECK(s.mr = ibv_reg_mr(s.pd, s.bytes, sizeof(s.bytes),
				IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	add_queue_pair();
}

/* No request here asks for a completion: `sq_sig_all` does. */
static struct ibv_send_wr empty_write(uint64_t id)
{
	return (struct ibv_send_wr){ .wr_id = id, .opcode = IBV_WR_RDMA_WRITE,
				     .wr.rdma = { (uintptr_t)s.bytes, s.mr->rkey } };
}

static int post(uint64_t id)
{
	struct ibv_send_wr wr = empty_write(id), *bad;

	return ibv_post_send(s.qp, &wr, &bad);
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc wc;

	while (ibv_poll_cq(s.cq, 1, &wc) == 0)
		sched_yield();
	return wc;
}

static pthread_t start(void *(*body)(void *), void *argument)
{
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, body, argument));
	usleep(PAUSE_US);
	return thread;
}

static void *join(pthread_t thread)
{
	void *result;

	CHECK(!pthread_join(thread, &result));
	return result;
}

static void refusals_set_errno(void)
{
	CHECK(ibv_dealloc_pd(s.pd) == EBUSY && ibv_destroy_cq(s.cq) == EBUSY);
	CHECK(ibv_destroy_comp_channel(s.channel) == EBUSY);
	CHECK(!ibv_create_cq(s.context, 0, NULL, NULL, 0) && errno == EINVAL);
	CHECK(!ibv_import_pd(s.context, 0) && errno == EOPNOTSUPP);
	CHECK(rsocket(AF_INET, SOCK_STREAM, 0) == -1 && errno == EOPNOTSUPP);
}

static void a_list_stops_at_its_bad_request(void)
{
	struct ibv_send_wr list[] = { empty_write(1), empty_write(2), empty_write(3) }, *bad;

	list[0].next = &list[1], list[1].next = &list[2], list[1].opcode = 99;
	CHECK(ibv_post_send(s.qp, list, &bad) == EINVAL && bad == &list[1]);
	list[0].wr_id = 4, list[1].opcode = IBV_WR_RDMA_READ;
	CHECK(ibv_post_send(s.qp, list, &bad) == EINVAL && bad == &list[1]);
	list[2].wr_id = 0xbad, list[2].num_sge = 1;
	list[2].sg_list = &(struct ibv_sge){ (uintptr_t)s.bytes, sizeof(s.bytes) + 1, s.mr->lkey };
	CHECK(!ibv_post_send(s.qp, &list[2], &bad));
	CHECK(next_completion().wr_id == 1 && next_completion().wr_id == 4);
	CHECK(next_completion().status != IBV_WC_SUCCESS);
}

static void a_reset_removes_only_its_own_completions(void)
{
	struct ibv_qp *first = s.qp, *second;
	struct ibv_wc wc;

	add_queue_pair();
	second = s.qp;
	for (int id = 0; id < 4; id++) {
		s.qp = id % 2 ? second : first;
		CHECK(!ibv_req_notify_cq(s.cq, 0) && !post(id));
		CHECK(!ibv_get_cq_event(s.channel, &s.cq, &(void *){ NULL }));
	}
	move_to(IBV_QPS_RESET, 0);
	CHECK(next_completion().wr_id == 0 && next_completion().wr_id == 2);
	CHECK(ibv_poll_cq(s.cq, 1, &wc) == 0);
}

static void write_inline(struct ibv_qp_ex *qp, int offset, char letter, size_t length)
{
	static char text[4096];

	qp->wr_id = letter;
	ibv_wr_rdma_write(qp, s.mr->rkey, (uintptr_t)s.bytes + offset);
	ibv_wr_set_inline_data(qp, memset(text, letter, length), length);
}

static void a_batch_goes_whole_or_not_at_all(void)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(s.qp);

	ibv_wr_start(qp);
	write_inline(qp, 4, 'x', 2);
	ibv_wr_abort(qp);
	ibv_wr_start(qp);
	write_inline(qp, 4, 'y', 2);
	write_inline(qp, 4, 'z', 4096);
	CHECK(ibv_wr_complete(qp) == EINVAL);
	ibv_wr_start(qp);
	for (int i = 0; i <= DEPTH; i++)
		write_inline(qp, 4, 'w', 2);
	CHECK(ibv_wr_complete(qp) == ENOMEM);
	ibv_wr_start(qp);
	write_inline(qp, 0, 'a', 2);
	write_inline(qp, 2, 'b', 2);
	CHECK(!ibv_wr_complete(qp));
	CHECK(next_completion().wr_id == 'a' && next_completion().wr_id == 'b');
	CHECK(!strcmp(s.bytes, "aabb"));
}

static atomic_int completed, sum_of_ids;

static void *post_and_poll(void *unused)
{
	for (int id = 1; completed < THREADS * WRITES; sched_yield()) {
		struct ibv_wc wc;
		int refusal = id <= WRITES ? post(id) : ENOMEM;

		CHECK(!refusal || refusal == ENOMEM);
		id += !refusal;
		if (ibv_poll_cq(s.cq, 1, &wc) == 1) {
			CHECK(wc.status == IBV_WC_SUCCESS);
			sum_of_ids += wc.wr_id;
			completed++;
		}
	}
	return NULL;
}

static void threads_share_the_queues(void)
{
	pthread_t threads[THREADS];

	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, post_and_poll, NULL));
	for (int i = 0; i < THREADS; i++)
		join(threads[i]);
	CHECK(sum_of_ids == THREADS * WRITES * (WRITES + 1) / 2);
}

/* Each of these three gives 0 or its errno. */
static void *get_cq_event(void *unused)
{
	struct ibv_cq *cq;
	void *context;

	if (ibv_get_cq_event(s.channel, &cq, &context))
		return (void *)(intptr_t)errno;
	CHECK(cq == s.cq && context == &s);
	return NULL;
}

static void *get_async_event(void *event)
{
	return (void *)(intptr_t)(ibv_get_async_event(s.context, event) ? errno : 0);
}

static void *get_cm_event(void *channel)
{
	struct rdma_cm_event *event;

	return (void *)(intptr_t)(rdma_get_cm_event(channel, &event) ? errno : 0);
}

static void waits_can_be_cancelled_or_turned_off(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct ibv_async_event event;
	struct { void *(*get)(void *), *argument; int fd; } waits[] = {
		{ get_cq_event, NULL, s.channel->fd },
		{ get_async_event, &event, s.context->async_fd },
		{ get_cm_event, channel, channel->fd },
	};

	for (int i = 0; i < 3; i++) {
		pthread_t thread = start(waits[i].get, waits[i].argument);

		CHECK(!pthread_cancel(thread) && join(thread) == PTHREAD_CANCELED);
		CHECK(!fcntl(waits[i].fd, F_SETFL, O_NONBLOCK));
		CHECK(waits[i].get(waits[i].argument) == (void *)EAGAIN);
	}
	rdma_destroy_event_channel(channel);
}

static atomic_int is_done;

static void *wait_and_tell(void *unused)
{
	void *result = get_cq_event(NULL);

	is_done = 1;
	return result;
}

static void on_signal(int number)
{
}

static void only_a_signal_without_restart_ends_a_wait(void)
{
	struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESTART };
	pthread_t thread;

	is_done = 0;
	CHECK(!sigaction(SIGUSR1, &action, NULL));
	thread = start(wait_and_tell, NULL);
	CHECK(!pthread_kill(thread, SIGUSR1) && !usleep(PAUSE_US) && !is_done);
	action.sa_flags = 0;
	CHECK(!sigaction(SIGUSR1, &action, NULL));
	while (!is_done)
		pthread_kill(thread, SIGUSR1), usleep(1000);
	CHECK(join(thread) == (void *)EINTR);
}

static void *destroy_and_tell(void *cq)
{
	CHECK(!(cq ? ibv_destroy_cq(cq) : ibv_destroy_qp(s.qp)));
	is_done = 1;
	return NULL;
}

static void destroying_waits_for_acknowledgements(void)
{
	struct pollfd readable = { s.channel->fd, POLLIN };
	struct ibv_async_event event;
	pthread_t thread;

	CHECK(!ibv_req_notify_cq(s.cq, 0) && !post(0) && !get_cq_event(NULL));
	CHECK(!ibv_req_notify_cq(s.cq, 0) && !post(0) && poll(&readable, 1, -1) == 1);
	next_completion(), next_completion();
	move_to(IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY);
	/* rxe looks at a draining queue only when it has work. */
	CHECK(!post(0) && !get_async_event(&event));
	CHECK(event.event_type == IBV_EVENT_SQ_DRAINED && event.element.qp == s.qp);

	is_done = 0;
	thread = start(destroy_and_tell, NULL);
	CHECK(!is_done);
	ibv_ack_async_event(&event), join(thread);
	is_done = 0;
	thread = start(destroy_and_tell, s.cq);
	CHECK(!is_done);
	ibv_ack_cq_events(s.cq, 1), join(thread);

	/* The second event went with its queue. */
	CHECK(!fcntl(s.channel->fd, F_SETFL, O_NONBLOCK) && get_cq_event(NULL) == (void *)EAGAIN);
}

static int open_descriptors(void)
{
	int count = 0;

	for (int fd = 0; fd < 256; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}

int main(int argc, char **argv)
{
	void (*checks[])(void) = {
		refusals_set_errno,
		a_list_stops_at_its_bad_request,
		a_reset_removes_only_its_own_completions,
		a_batch_goes_whole_or_not_at_all,
		threads_share_the_queues,
		waits_can_be_cancelled_or_turned_off,
		only_a_signal_without_restart_ends_a_wait,
		destroying_waits_for_acknowledgements,
	};
	int after_first = 0;

	gid_index = atoi(argv[1]);
	for (size_t i = 0; i < sizeof(checks) / sizeof(*checks); i++) {
		set_up();
		checks[i]();
		/* Closing the device destroys all that is left. */
		CHECK(!ibv_close_device(s.context));
		after_first = after_first ?: open_descriptors();
		CHECK(open_descriptors() <= after_first);
	}
	return 0;
}
