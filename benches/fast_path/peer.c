/*
 * The libibverbs side of the comparison; side.rs says what each routine does.
 *
 * EXTENDED_POST chooses ibv_wr_* over ibv_post_send, and EXTENDED_POLL chooses ibv_start_poll over
 * ibv_poll_cq. All four builds are measured, and the cheapest counts in each case.
 */
#include <err.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 16, CYCLES = BATCH / 2, MESSAGE_BYTES = 64, PORT = 1, IPV4_GID = 1, QKEY = 1 };
enum { HEADER_BYTES = sizeof(struct ibv_grh), TIMEOUT_MS = 20000 };

/* Each routine is compiled for one shape, so none tests it. */
enum shape { PLAIN, SHARED, DATAGRAM };

struct tally {
	uint32_t completions;
	uint64_t ids;
	uint32_t bytes;
};

struct state {
	struct ibv_qp *qp;
	struct ibv_qp_ex *qp_ex;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cq_ex;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	uint32_t qp_number;
	/* What a receive takes before the message. */
	size_t header;
	/* A poll asks for no more than is there, which spares it a last look at the ring. */
	int wanted;
	struct tally tally;
	struct ibv_sge sources[BATCH], sinks[BATCH];
	struct ibv_recv_wr receives[BATCH];
	struct ibv_send_wr sends[BATCH], chain[BATCH];
	struct {
		uint8_t sources[BATCH][MESSAGE_BYTES], sinks[BATCH][HEADER_BYTES + MESSAGE_BYTES];
	} memory;
};

#define INLINE static inline __attribute__((always_inline))

#define REQUIRE(condition)                                                                         \
	do {                                                                                       \
		if (__builtin_expect(!(condition), 0))                                             \
			errx(1, "the peer failed at %s", #condition);                              \
	} while (0)

INLINE void idle(struct state *s, enum shape shape, size_t id)
{
}

INLINE void post_recv(struct state *s, enum shape shape, size_t id)
{
	struct ibv_recv_wr *refused;

	if (shape == SHARED)
		REQUIRE(ibv_post_srq_recv(s->srq, &s->receives[id], &refused) == 0);
	else
		REQUIRE(ibv_post_recv(s->qp, &s->receives[id], &refused) == 0);
}

/* Posts `count` sends from the id `first`. `list` holds the same requests, prebuilt. */
INLINE void post_sends(struct state *s, enum shape shape, struct ibv_send_wr *list, size_t first,
		       size_t count)
{
	if (EXTENDED_POST) {
		struct ibv_qp_ex *qp = s->qp_ex;

		ibv_wr_start(qp);
		for (size_t id = first; id != first + count; id++) {
			qp->wr_id = id;
			ibv_wr_send(qp);
			if (shape == DATAGRAM)
				ibv_wr_set_ud_addr(qp, s->ah, s->qp_number, QKEY);
			ibv_wr_set_sge(qp, s->sources[id].lkey, s->sources[id].addr, MESSAGE_BYTES);
		}
		REQUIRE(ibv_wr_complete(qp) == 0);
	} else {
		struct ibv_send_wr *refused;

		REQUIRE(ibv_post_send(s->qp, list, &refused) == 0);
	}
}

INLINE void post_send(struct state *s, enum shape shape, size_t id)
{
	post_sends(s, shape, &s->sends[id], id, 1);
}

INLINE void post_batch(struct state *s, enum shape shape, size_t id)
{
	post_sends(s, shape, s->chain, 0, BATCH);
}

INLINE void add(struct tally *tally, enum ibv_wc_status status, uint64_t id, uint32_t bytes)
{
	REQUIRE(status == IBV_WC_SUCCESS);
	tally->completions++;
	tally->ids += id;
	tally->bytes += bytes;
}

INLINE void poll_once(struct state *s, enum shape shape, size_t id)
{
	if (EXTENDED_POLL) {
		static struct ibv_poll_cq_attr attributes;
		struct ibv_cq_ex *cq = s->cq_ex;
		int status = ibv_start_poll(cq, &attributes);

		if (status == ENOENT)
			return;
		for (int left = s->wanted;; status = ibv_next_poll(cq)) {
			REQUIRE(status == 0);
			add(&s->tally, cq->status, cq->wr_id, ibv_wc_read_byte_len(cq));
			if (--left == 0)
				break;
		}
		ibv_end_poll(cq);
	} else {
		struct ibv_wc found[2 * BATCH];
		int count = ibv_poll_cq(s->cq, s->wanted, found);

		if (count == 0)
			return;
		REQUIRE(count > 0);
		for (struct ibv_wc *wc = found; wc != found + count; wc++)
			add(&s->tally, wc->status, wc->wr_id, wc->byte_len);
	}
}

INLINE void cycle(struct state *s, enum shape shape, size_t id)
{
	poll_once(s, shape, id);
	post_recv(s, shape, CYCLES + id);
	post_send(s, shape, CYCLES + id);
}

/* The loop of `routine` in side.rs. gcc -O2 unrolls nothing, so the counter is left alone. */
#define ROUTINE(step, shape)                                                                       \
	static void step##_##shape(struct state *s, size_t left)                                   \
	{                                                                                          \
		while (left != 0) {                                                                \
			asm volatile("" : : : "memory");                                           \
			step(s, shape, --left);                                                    \
		}                                                                                  \
	}

#define ROUTINE_NAME(step, shape) step##_##shape,

#define EACH_STEP(apply, shape)                                                                    \
	apply(idle, shape) apply(post_recv, shape) apply(post_send, shape)                         \
	apply(post_batch, shape) apply(poll_once, shape) apply(cycle, shape)

EACH_STEP(ROUTINE, PLAIN)
EACH_STEP(ROUTINE, SHARED)
EACH_STEP(ROUTINE, DATAGRAM)

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);

	for (; devices && *devices; devices++)
		if (strcmp(ibv_get_device_name(*devices), name) == 0)
			return ibv_open_device(*devices);
	errx(1, "libibverbs finds no device %s", name);
}

static void create_queues(struct state *s, enum shape shape, struct ibv_pd *pd)
{
	if (EXTENDED_POLL) {
		struct ibv_cq_init_attr_ex cq = {
			.cqe = 2 * BATCH,
			.wc_flags = IBV_WC_EX_WITH_BYTE_LEN,
			.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
			.flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED,
		};

		REQUIRE(s->cq_ex = ibv_create_cq_ex(pd->context, &cq));
		s->cq = ibv_cq_ex_to_cq(s->cq_ex);
	} else {
		REQUIRE(s->cq = ibv_create_cq(pd->context, 2 * BATCH, NULL, NULL, 0));
	}

	if (shape == SHARED) {
		struct ibv_srq_init_attr srq = { .attr = { .max_wr = BATCH, .max_sge = 1 } };

		REQUIRE(s->srq = ibv_create_srq(pd, &srq));
	}

	struct ibv_qp_init_attr_ex qp = {
		.srq = s->srq,
		.send_cq = s->cq,
		.recv_cq = s->cq,
		.cap = { .max_send_wr = BATCH, .max_recv_wr = BATCH,
			 .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = shape == DATAGRAM ? IBV_QPT_UD : IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};

	if (EXTENDED_POST) {
		qp.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		qp.send_ops_flags = IBV_QP_EX_WITH_SEND;
	}
	REQUIRE(s->qp = ibv_create_qp_ex(pd->context, &qp));
	s->qp_number = s->qp->qp_num;
	if (EXTENDED_POST) {
		REQUIRE(s->qp_ex = ibv_qp_to_qp_ex(s->qp));
		s->qp_ex->wr_flags = IBV_SEND_SIGNALED;
	}
}

static void connect_to_itself(struct state *s, enum shape shape)
{
	struct ibv_qp *qp = s->qp;
	struct ibv_qp_attr to = {
		.port_num = PORT,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = PORT,
			     .grh = { .sgid_index = IPV4_GID, .hop_limit = 64 } },
		.qkey = QKEY,
		.min_rnr_timer = 24,
		.timeout = 16,
		.retry_cnt = 6,
		.rnr_retry = 6,
	};
	const struct {
		enum ibv_qp_state state;
		int rc, ud;
	} steps[] = {
		{ IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		  IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY },
		{ IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		  0 },
		{ IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
				       IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY,
		  IBV_QP_SQ_PSN },
	};

	REQUIRE(ibv_query_gid(qp->context, PORT, IPV4_GID, &to.ah_attr.grh.dgid) == 0);
	for (size_t i = 0; i < sizeof(steps) / sizeof(*steps); i++) {
		int mask = shape == DATAGRAM ? steps[i].ud : steps[i].rc;

		to.qp_state = steps[i].state;
		REQUIRE(ibv_modify_qp(qp, &to, IBV_QP_STATE | mask) == 0);
	}
	if (shape == DATAGRAM)
		REQUIRE(s->ah = ibv_create_ah(qp->pd, &to.ah_attr));
}

/* With no channel, each call waits for its event. */
static void connect_to_mirror(struct state *s, struct sockaddr *mirror)
{
	struct rdma_conn_param parameters = { .qp_num = s->qp_number };
	struct rdma_cm_id *id;

	REQUIRE(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) == 0);
	REQUIRE(rdma_resolve_addr(id, NULL, mirror, TIMEOUT_MS) == 0);
	REQUIRE(rdma_resolve_route(id, TIMEOUT_MS) == 0);
	REQUIRE(rdma_connect(id, &parameters) == 0);
}

static void build_requests(struct state *s, uint32_t key)
{
	for (size_t id = 0; id < BATCH; id++) {
		s->sources[id] = (struct ibv_sge){ (uintptr_t)s->memory.sources[id], MESSAGE_BYTES, key };
		s->sinks[id] = (struct ibv_sge){ (uintptr_t)s->memory.sinks[id],
						 s->header + MESSAGE_BYTES, key };
		s->receives[id] =
			(struct ibv_recv_wr){ .wr_id = id, .sg_list = &s->sinks[id], .num_sge = 1 };
		s->chain[id] = s->sends[id] = (struct ibv_send_wr){
			.wr_id = id,
			.sg_list = &s->sources[id],
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.send_flags = IBV_SEND_SIGNALED,
			.wr.ud = { s->ah, s->qp_number, QKEY },
		};
		if (id > 0)
			s->chain[id - 1].next = &s->chain[id];
	}
}

/* What this makes lasts until the process ends. */
static struct state *open_state(const char *device, uint8_t shape, struct sockaddr *mirror)
{
	struct state *s;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;

	REQUIRE(s = calloc(1, sizeof(*s)));
	REQUIRE(context = open_device(device));
	REQUIRE(pd = ibv_alloc_pd(context));
	REQUIRE(mr = ibv_reg_mr(pd, &s->memory, sizeof(s->memory), IBV_ACCESS_LOCAL_WRITE));
	s->header = shape == DATAGRAM ? HEADER_BYTES : 0;
	create_queues(s, shape, pd);
	if (mirror)
		connect_to_mirror(s, mirror);
	else
		connect_to_itself(s, shape);
	build_requests(s, mr->lkey);
	return s;
}

static void prepare(struct state *s, uint8_t stamp, size_t wanted)
{
	memset(s->memory.sources, stamp, sizeof(s->memory.sources));
	memset(s->memory.sinks, 0, sizeof(s->memory.sinks));
	s->tally = (struct tally){ 0 };
	s->wanted = wanted;
}

static size_t outcome(struct state *s, uint8_t stamp, struct tally *tally)
{
	uint8_t message[MESSAGE_BYTES];
	size_t delivered = 0;

	memset(message, stamp, sizeof(message));
	for (size_t id = 0; id < BATCH; id++)
		delivered += memcmp(s->memory.sinks[id] + s->header, message, sizeof(message)) == 0;
	*tally = s->tally;
	tally->bytes -= tally->completions / 2 * s->header;
	return delivered;
}

const struct peer {
	void (*routines[3][6])(struct state *, size_t);
	struct state *(*open)(const char *, uint8_t, struct sockaddr *);
	void (*prepare)(struct state *, uint8_t, size_t);
	size_t (*outcome)(struct state *, uint8_t, struct tally *);
} peer = {
	{ { EACH_STEP(ROUTINE_NAME, PLAIN) },
	  { EACH_STEP(ROUTINE_NAME, SHARED) },
	  { EACH_STEP(ROUTINE_NAME, DATAGRAM) } },
	open_state,
	prepare,
	outcome,
};
