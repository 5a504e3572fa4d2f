/*
 * The C side of the comparison, which mirrors worker.rs: peer DEVICE ADDRESS
 *
 * It keeps every request prebuilt. Only connect_asking asks for the port's MTU and GID each time.
 */
#include <arpa/inet.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <semaphore.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { CQ_ENTRIES = 256, SMALL_BYTES = 4096, LARGE_BYTES = 16 << 20, TIMEOUT_MS = 60000 };
enum { PORT = 1, IPV4_GID = 1, READ_DEPTH = 16, RETRIES = 6 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

#define REQUIRE(condition)                                                                         \
	do {                                                                                       \
		if (!(condition))                                                                  \
			err(1, "the peer failed at %s", #condition);                               \
	} while (0)

static const char *device_name;
static struct sockaddr_in address = { .sin_family = AF_INET };
static struct rdma_event_channel *server, *client;
static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_qp_init_attr queues = {
	.cap = { .max_send_wr = 64, .max_recv_wr = 64, .max_send_sge = 2, .max_recv_sge = 2,
		 .max_inline_data = 32 },
	.qp_type = IBV_QPT_RC,
};
static struct ibv_qp_attr settings = {
	.port_num = PORT,
	.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
	.ah_attr = { .is_global = 1, .port_num = PORT,
		     .grh = { .sgid_index = IPV4_GID, .hop_limit = 64 } },
	.max_rd_atomic = READ_DEPTH,
	.max_dest_rd_atomic = READ_DEPTH,
	.min_rnr_timer = 24,
	.timeout = 16,
	.retry_cnt = RETRIES,
	.rnr_retry = RETRIES,
};
static struct rdma_conn_param terms = {
	.initiator_depth = READ_DEPTH,
	.responder_resources = READ_DEPTH,
	.retry_count = RETRIES,
	.rnr_retry_count = RETRIES,
};
static void *memory;
static size_t memory_bytes;
static sem_t server_spoke;
static long long elapsed;

static long long now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void start(void)
{
	getppid();
	elapsed -= now();
}

static void stop(void)
{
	elapsed += now();
	getppid();
}

static void repeat(int turns, void (*step)(void))
{
	start();
	while (turns--)
		step();
	stop();
}

static void ask_for_path(void)
{
	struct ibv_port_attr port;

	REQUIRE(ibv_query_port(context, PORT, &port) == 0);
	settings.path_mtu = port.active_mtu;
	if (context->device->transport_type != IBV_TRANSPORT_IWARP)
		REQUIRE(ibv_query_gid(context, PORT, IPV4_GID, &settings.ah_attr.grh.dgid) == 0);
}

static void open_level(void)
{
	struct rdma_cm_id *listener;

	REQUIRE((server = rdma_create_event_channel()) && (client = rdma_create_event_channel()));
	REQUIRE(rdma_create_id(server, &listener, NULL, RDMA_PS_TCP) == 0);
	REQUIRE(rdma_bind_addr(listener, (struct sockaddr *)&address) == 0);
	REQUIRE(rdma_listen(listener, 0) == 0);
	address.sin_port = rdma_get_src_port(listener);
	REQUIRE(context = listener->verbs);
	REQUIRE(strcmp(ibv_get_device_name(context->device), device_name) == 0);
	REQUIRE(pd = ibv_alloc_pd(context));
	REQUIRE(queues.send_cq = queues.recv_cq = ibv_create_cq(context, CQ_ENTRIES, NULL, NULL, 0));
	ask_for_path();
	REQUIRE(sem_init(&server_spoke, 0, 0) == 0);
}

static void list(void)
{
	struct ibv_device **devices, **device;

	REQUIRE(device = devices = ibv_get_device_list(NULL));
	while (*device && strcmp(ibv_get_device_name(*device), device_name))
		device++;
	REQUIRE(*device);
	ibv_free_device_list(devices);
}

static void cycle_context(void)
{
	struct ibv_context *other;

	REQUIRE((other = ibv_open_device(context->device)) && ibv_close_device(other) == 0);
}

static void cycle_pd(void)
{
	struct ibv_pd *other;

	REQUIRE((other = ibv_alloc_pd(context)) && ibv_dealloc_pd(other) == 0);
}

static void cycle_registration(void)
{
	struct ibv_mr *mr;

	REQUIRE((mr = ibv_reg_mr(pd, memory, memory_bytes, ACCESS)) && ibv_dereg_mr(mr) == 0);
}

static void repeat_registration(int turns, size_t bytes)
{
	memory_bytes = bytes;
	memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	REQUIRE(memory != MAP_FAILED);
	memset(memory, 1, bytes);
	repeat(turns, cycle_registration);
	REQUIRE(munmap(memory, bytes) == 0);
}

static void cycle_cq_on(struct ibv_comp_channel *channel)
{
	struct ibv_cq *cq;

	REQUIRE((cq = ibv_create_cq(context, CQ_ENTRIES, NULL, channel, 0)));
	REQUIRE(ibv_destroy_cq(cq) == 0);
}

static void cycle_cq(void)
{
	cycle_cq_on(NULL);
}

static void cycle_cq_with_channel(void)
{
	struct ibv_comp_channel *channel;

	REQUIRE(channel = ibv_create_comp_channel(context));
	cycle_cq_on(channel);
	REQUIRE(ibv_destroy_comp_channel(channel) == 0);
}

static void modify(struct ibv_qp *qp, enum ibv_qp_state state, int mask)
{
	settings.qp_state = state;
	REQUIRE(ibv_modify_qp(qp, &settings, IBV_QP_STATE | mask) == 0);
}

static struct ibv_qp *create_qp(void)
{
	struct ibv_qp_init_attr asked = queues;
	struct ibv_qp *qp;

	REQUIRE(qp = ibv_create_qp(pd, &asked));
	modify(qp, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	return qp;
}

static void cycle_qp(void)
{
	REQUIRE(ibv_destroy_qp(create_qp()) == 0);
}

static void check_ready(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr made;
	struct ibv_qp_attr found;

	REQUIRE(ibv_query_qp(qp, &found, IBV_QP_STATE, &made) == 0);
	REQUIRE(found.qp_state == IBV_QPS_RTS);
}

static void connect_pair(bool is_asking)
{
	struct ibv_qp *qps[2] = { create_qp(), create_qp() };

	start();
	for (int end = 0; end < 2; end++) {
		if (is_asking)
			ask_for_path();
		settings.dest_qp_num = qps[!end]->qp_num;
		modify(qps[end], IBV_QPS_RTR,
		       IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
			       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
		modify(qps[end], IBV_QPS_RTS,
		       IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			       IBV_QP_RNR_RETRY);
	}
	stop();
	for (int end = 0; end < 2; end++) {
		check_ready(qps[end]);
		REQUIRE(ibv_destroy_qp(qps[end]) == 0);
	}
}

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	REQUIRE(rdma_get_cm_event(channel, &event) == 0);
	REQUIRE(event->event == kind);
	id = event->id;
	REQUIRE(rdma_ack_cm_event(event) == 0);
	return id;
}

static void give_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr asked = queues;

	REQUIRE(rdma_create_qp(id, pd, &asked) == 0);
}

static void clear_up(struct rdma_cm_id *id)
{
	expect(id->channel, RDMA_CM_EVENT_DISCONNECTED);
	rdma_destroy_qp(id);
	REQUIRE(rdma_destroy_id(id) == 0);
}

static void *answer(void *turns)
{
	for (int turn = 0; turn < *(int *)turns; turn++) {
		struct rdma_cm_id *id = expect(server, RDMA_CM_EVENT_CONNECT_REQUEST);

		give_qp(id);
		REQUIRE(rdma_accept(id, &terms) == 0);
		expect(server, RDMA_CM_EVENT_ESTABLISHED);
		sem_post(&server_spoke);
		clear_up(id);
		sem_post(&server_spoke);
	}
	return NULL;
}

static void connect_by_manager(int turns)
{
	pthread_t serving;

	REQUIRE(pthread_create(&serving, NULL, answer, &turns) == 0);
	for (int turn = 0; turn < turns; turn++) {
		struct rdma_cm_id *id;

		start();
		REQUIRE(rdma_create_id(client, &id, NULL, RDMA_PS_TCP) == 0);
		REQUIRE(rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, TIMEOUT_MS) == 0);
		expect(client, RDMA_CM_EVENT_ADDR_RESOLVED);
		REQUIRE(rdma_resolve_route(id, TIMEOUT_MS) == 0);
		expect(client, RDMA_CM_EVENT_ROUTE_RESOLVED);
		give_qp(id);
		REQUIRE(rdma_connect(id, &terms) == 0);
		expect(client, RDMA_CM_EVENT_ESTABLISHED);
		REQUIRE(sem_wait(&server_spoke) == 0);
		stop();
		check_ready(id->qp);
		REQUIRE(rdma_disconnect(id) == 0);
		clear_up(id);
		REQUIRE(sem_wait(&server_spoke) == 0);
	}
	REQUIRE(pthread_join(serving, NULL) == 0);
}

static void run(const char *name, int turns)
{
	if (!strcmp(name, "list"))
		return repeat(turns, list);
	if (!context)
		open_level();
	if (!strcmp(name, "open"))
		repeat(turns, cycle_context);
	else if (!strcmp(name, "pd"))
		repeat(turns, cycle_pd);
	else if (!strcmp(name, "register_small"))
		repeat_registration(turns, SMALL_BYTES);
	else if (!strcmp(name, "register_large"))
		repeat_registration(turns, LARGE_BYTES);
	else if (!strcmp(name, "cq"))
		repeat(turns, cycle_cq);
	else if (!strcmp(name, "cq_with_channel"))
		repeat(turns, cycle_cq_with_channel);
	else if (!strcmp(name, "qp"))
		repeat(turns, cycle_qp);
	else if (!strcmp(name, "connect"))
		while (turns--)
			connect_pair(false);
	else if (!strcmp(name, "connect_asking"))
		while (turns--)
			connect_pair(true);
	else if (!strcmp(name, "connect_cm"))
		connect_by_manager(turns);
	else
		errx(1, "there is no case %s", name);
}

int main(int count, char **arguments)
{
	char name[32];
	int turns;

	REQUIRE(count == 3 && inet_pton(AF_INET, arguments[2], &address.sin_addr) == 1);
	device_name = arguments[1];
	while (scanf("%31s %d", name, &turns) == 2) {
		elapsed = 0;
		run(name, turns);
		printf("%lld\n", elapsed);
		fflush(stdout);
	}
	return 0;
}
