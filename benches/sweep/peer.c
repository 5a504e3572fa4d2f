/* One end of the game, for libibverbs and librdmacm: `peer GAME ADDRESS PORT`.
 * game.rs describes the game, and polling.rs has the same loop. */
#include <arpa/inet.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096
#define PAST_CACHES (1 << 28)
#define RECEIVE (1ull << 32)
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

struct target {
	uint64_t address;
	uint32_t key;
};

struct side {
	struct rdma_event_channel *channel;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_sge source, sink;
	struct target target;
	struct ibv_qp **pairs;
	unsigned count, built;
};

static size_t size;
static unsigned is_echo, is_client, queue_pairs, threads, window, send_depth, milliseconds;
static struct sockaddr_in address = { .sin_family = AF_INET };

static double now(void)
{
	struct timespec time;
	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static void post_recv(struct side *side, uint64_t tag)
{
	struct ibv_recv_wr request = { .wr_id = tag, .sg_list = &side->sink, .num_sge = 1 }, *bad;
	MUST(!ibv_post_recv(side->pairs[tag - RECEIVE], &request, &bad));
}

/* Gives `id` the next queue pair. The first also picks the context. */
static void build(struct side *side, struct rdma_cm_id *id)
{
	if (!side->pd) {
		size_t pages = (size + PAGE - 1) / PAGE * PAGE, gap = size < PAST_CACHES ? pages : 0;
		size_t length = gap + (pages ?: PAGE);
		void *memory = aligned_alloc(PAGE, length);
		int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
		struct ibv_mr *mr;
		MUST(memory && (side->pd = ibv_alloc_pd(id->verbs)));
		MUST(mr = ibv_reg_mr(side->pd, memset(memory, 1, length), length, access));
		MUST(side->cq = ibv_create_cq(id->verbs, side->count * (send_depth + 1), 0, 0, 0));
		MUST(side->pairs = calloc(side->count, sizeof(*side->pairs)));
		side->source = (struct ibv_sge){ (uintptr_t)memory, size, mr->lkey };
		side->sink = (struct ibv_sge){ (uintptr_t)memory + gap, size, mr->lkey };
		side->target = (struct target){ side->sink.addr, mr->rkey };
	}
	struct ibv_qp_init_attr wanted = {
		.send_cq = side->cq, .recv_cq = side->cq, .qp_type = IBV_QPT_RC,
		.cap = { .max_send_wr = send_depth, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	MUST(!rdma_create_qp(id, side->pd, &wanted));
	side->pairs[side->built] = id->qp;
	post_recv(side, RECEIVE | side->built++);
}

static void dial(struct side *side)
{
	struct rdma_cm_id *id;
	MUST(!rdma_create_id(side->channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&address, 20000));
}

static void connect_all(struct side *side)
{
	struct rdma_cm_id *listener;
	MUST(side->channel = rdma_create_event_channel());
	if (is_client) {
		dial(side);
	} else {
		MUST(!rdma_create_id(side->channel, &listener, NULL, RDMA_PS_TCP));
		MUST(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 16));
		printf("%u\n", ntohs(rdma_get_src_port(listener)));
		fflush(stdout);
	}
	for (unsigned connected = 0; connected < side->count;) {
		struct rdma_conn_param terms = { .retry_count = 6, .rnr_retry_count = 6 };
		struct rdma_cm_event *event;
		MUST(!rdma_get_cm_event(side->channel, &event));
		switch (event->event) {
		case RDMA_CM_EVENT_ADDR_RESOLVED:
			MUST(!rdma_resolve_route(event->id, 20000));
			break;
		case RDMA_CM_EVENT_ROUTE_RESOLVED:
			build(side, event->id);
			MUST(!rdma_connect(event->id, &terms));
			break;
		case RDMA_CM_EVENT_CONNECT_REQUEST:
			build(side, event->id);
			terms.private_data = &side->target;
			terms.private_data_len = sizeof(side->target);
			MUST(!rdma_accept(event->id, &terms));
			break;
		default:
			MUST(event->event == RDMA_CM_EVENT_ESTABLISHED);
			if (is_client)
				memcpy(&side->target, event->param.conn.private_data, sizeof(side->target));
			if (++connected < side->count && is_client)
				dial(side);
		}
		rdma_ack_cm_event(event);
	}
}

static void *play(void *argument)
{
	struct side own = { .count = is_client ? queue_pairs : queue_pairs * threads }, *side = &own;
	connect_all(side);
	usleep(is_client ? 50000 : 0); /* see Side::settle */
	while (!is_client && !is_echo)
		pause();

	struct ibv_send_wr *bad, request = {
		.sg_list = &side->source, .num_sge = 1, .send_flags = IBV_SEND_SIGNALED,
		.opcode = is_echo ? IBV_WR_SEND : IBV_WR_RDMA_WRITE,
		.wr.rdma = { side->target.address, side->target.key },
	};
	unsigned *busy = calloc(side->count, sizeof(*busy)), allowed = is_client ? window : 0, next = 0;
	uint64_t done = 0, before = 0, next_look = queue_pairs > window ? queue_pairs : window;
	for (double start = 0;;) {
		for (; allowed > 0 && busy[next] < send_depth; allowed--) {
			request.wr_id = next;
			MUST(!ibv_post_send(side->pairs[next], &request, &bad));
			busy[next]++;
			next = next + 1 == side->count ? 0 : next + 1;
		}
		struct ibv_wc completions[16];
		int polled = ibv_poll_cq(side->cq, 16, completions);
		MUST(polled >= 0);
		for (struct ibv_wc *completion = completions; polled--; completion++) {
			MUST(completion->status == IBV_WC_SUCCESS);
			if (completion->wr_id < RECEIVE)
				busy[completion->wr_id]--;
			else
				post_recv(side, completion->wr_id);
			if (completion->wr_id >= RECEIVE || !is_echo)
				allowed++, done++;
		}
		if (!is_client || done < next_look)
			continue;
		if (!start)
			start = now(), before = done;
		double elapsed = now() - start;
		next_look = done + (done - before) / 8 + window;
		if (elapsed >= milliseconds / 1e3) {
			*(double *)argument = (done - before) * (is_echo ? 2 : 1) / elapsed;
			return NULL;
		}
	}
}

int main(int count, char **arguments)
{
	char kind[6];
	MUST(count == 4 && sscanf(arguments[1], "%5[a-z],%zu,%u,%u,%u,%u,%u", kind, &size, &queue_pairs,
				  &threads, &window, &send_depth, &milliseconds) == 7 && threads <= 2);
	MUST(inet_pton(AF_INET, arguments[2], &address.sin_addr) == 1);
	address.sin_port = htons(atoi(arguments[3]));
	is_echo = !strcmp(kind, "echo");
	is_client = address.sin_port != 0;

	double rates[2] = { 0 };
	pthread_t second;
	int has_second = is_client && threads == 2;
	MUST(!has_second || !pthread_create(&second, NULL, play, &rates[1]));
	play(&rates[0]);
	MUST(!has_second || !pthread_join(second, NULL));
	printf("%f\n", 1e9 / (rates[0] + rates[1]));
	fflush(stdout);
	pause();
}
