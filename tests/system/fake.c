/*
 * A libibverbs with two adapters, InfiniBand and iWARP, whose queue pairs reach those of their own
 * context at once. A memfd stands for a dma-buf. It aborts where its caller breaks a rule.
 * Each context is for one thread.
 */
#define _GNU_SOURCE
#include <assert.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { SLOTS = 512, LID = 7, MAX_INLINE = 200, PIECES = 4 };

struct mr { struct ibv_mr mr; char *bytes; uint64_t iova; unsigned access; };
struct cq { struct ibv_cq cq; struct ibv_wc entries[SLOTS]; unsigned head, tail; };
struct receive { uint64_t id; struct ibv_sge piece; };
struct qp {
	struct ibv_qp qp;
	struct ibv_qp_attr attr;
	struct receive receives[SLOTS];
	unsigned head, tail, unacknowledged;
};
struct context {
	struct verbs_context verbs;
	struct mr *mrs[SLOTS];
	struct qp *qps[SLOTS];
	unsigned last_key, last_number;
	int countdown, refusal, fails_next_poll, jammed_polls;
	struct ibv_async_event event;
};

static struct ibv_device devices[] = { { .name = "fake_ib0" }, { .name = "fake_iw0" } };

static struct context *of(struct ibv_context *context)
{
	return (void *)((char *)context - offsetof(struct context, verbs.context));
}

static void *fail(int reason) { errno = reason; return NULL; }

/* What a test calls with native handles. */

void fake_refuse(struct ibv_context *context, int nth_request, int reason)
{
	of(context)->countdown = nth_request;
	of(context)->refusal = reason;
}

void fake_fail_poll(struct ibv_context *context) { of(context)->fails_next_poll = 1; }

void fake_jam_polls(struct ibv_context *context, int count) { of(context)->jammed_polls = count; }

void fake_repeat_completion(struct cq *cq)
{
	cq->entries[cq->tail % SLOTS] = cq->entries[(cq->tail - 1) % SLOTS];
	cq->tail++;
}

unsigned fake_access(struct ibv_mr *mr) { return ((struct mr *)mr)->access; }

int fake_are_related(struct ibv_context *context, struct ibv_pd *pd, struct ibv_cq *cq, struct ibv_qp *qp)
{
	return pd->context == context && qp->pd == pd && qp->send_cq == cq;
}

void fake_raise(struct ibv_qp *qp)
{
	of(qp->context)->event = (struct ibv_async_event){ { .qp = qp }, IBV_EVENT_COMM_EST };
	eventfd_write(qp->context->async_fd, 1);
}

#ifdef OWN_LIBRARY
const char rdma_verbs_c_library;
#endif

/* The data path. */

static void complete(struct ibv_cq *on, struct ibv_wc entry)
{
	struct cq *cq = (struct cq *)on;

	cq->entries[cq->tail++ % SLOTS] = entry;
}

static int poll_cq(struct ibv_cq *on, int room, struct ibv_wc *entries)
{
	struct cq *cq = (struct cq *)on;
	int count = 0;

	if (of(on->context)->jammed_polls > 0)
		return of(on->context)->jammed_polls--, -1;
	while (count < room && cq->head != cq->tail)
		entries[count++] = cq->entries[cq->head++ % SLOTS];
	/* As mlx5's does, it loses what it had taken. */
	if (of(on->context)->fails_next_poll) {
		of(on->context)->fails_next_poll = 0;
		return -2;
	}
	return count;
}

static int arm(struct ibv_cq *cq, int solicited_only) { return 0; }

static char *reach(struct context *context, uint32_t key, uint64_t address, size_t length, unsigned access)
{
	struct mr *mr = context->mrs[key];

	assert(length > 0 && (mr->access & access) == access);
	assert(address >= mr->iova && address + length <= mr->iova + mr->mr.length);
	return mr->bytes + (address - mr->iova);
}

static void flush_receives(struct qp *qp)
{
	while (qp->qp.state == IBV_QPS_ERR && qp->head != qp->tail)
		complete(qp->qp.recv_cq, (struct ibv_wc){ qp->receives[qp->head++ % SLOTS].id,
							  IBV_WC_WR_FLUSH_ERR, .qp_num = qp->qp.qp_num });
}

static int post_recv(struct ibv_qp *on, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = (struct qp *)on;

	for (; wr; wr = wr->next) {
		if (--of(on->context)->countdown == 0)
			return *bad = wr, of(on->context)->refusal;
		qp->receives[qp->tail++ % SLOTS] =
			(struct receive){ wr->wr_id, wr->num_sge ? wr->sg_list[0] : (struct ibv_sge){ 0 } };
		flush_receives(qp);
	}
	return 0;
}

static void run(struct context *context, struct qp *qp, struct ibv_send_wr *wr)
{
	struct qp *peer = context->qps[qp->attr.dest_qp_num];
	int reads = wr->opcode == IBV_WR_RDMA_READ, writes = wr->opcode == IBV_WR_RDMA_WRITE;
	int is_iwarp = qp->qp.context->device == &devices[1];
	struct receive receive = { .piece = { wr->wr.rdma.remote_addr, .lkey = wr->wr.rdma.rkey } };
	uint32_t moved = 0;

	assert(qp->attr.ah_attr.dlid == LID);
	if (!reads && !writes) {
		assert(peer->head != peer->tail);
		receive = peer->receives[peer->head++ % SLOTS];
	}
	for (struct ibv_sge *piece = wr->sg_list; piece != wr->sg_list + wr->num_sge; piece++) {
		char *near = wr->send_flags & IBV_SEND_INLINE ? (char *)piece->addr :
			reach(context, piece->lkey, piece->addr, piece->length,
			      reads && is_iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
		char *far = reach(context, receive.piece.lkey, receive.piece.addr + moved, piece->length, 0);

		memmove(reads ? near : far, reads ? far : near, piece->length);
		moved += piece->length;
	}
	if (!reads && !writes)
		complete(peer->qp.recv_cq, (struct ibv_wc){
			receive.id, .opcode = IBV_WC_RECV, .byte_len = moved, .qp_num = peer->qp.qp_num,
			.invalidated_rkey = wr->opcode == IBV_WR_SEND_WITH_INV ? wr->invalidate_rkey : 0,
			.wc_flags = wr->opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV : IBV_WC_IP_CSUM_OK });
	if (wr->send_flags & IBV_SEND_SIGNALED)
		complete(qp->qp.send_cq, (struct ibv_wc){
			wr->wr_id, .byte_len = moved, .qp_num = qp->qp.qp_num,
			.opcode = reads ? IBV_WC_RDMA_READ : writes ? IBV_WC_RDMA_WRITE : IBV_WC_SEND });
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct context *context = of(qp->context);

	for (; wr; wr = wr->next) {
		if (--context->countdown == 0)
			return *bad = wr, context->refusal;
		if (qp->state == IBV_QPS_ERR)
			complete(qp->send_cq, (struct ibv_wc){ wr->wr_id, IBV_WC_WR_FLUSH_ERR, .qp_num = qp->qp_num });
		else
			run(context, (struct qp *)qp, wr);
	}
	return 0;
}

/* Devices. */

static int query_device(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
			struct ibv_device_attr_ex *attr, size_t size)
{
	*attr = (struct ibv_device_attr_ex){
		.orig_attr = { "1.2.3", .max_mr_size = 1 << 30, .max_qp_wr = SLOTS, .max_sge = PIECES,
			       .max_sge_rd = PIECES, .max_cqe = SLOTS, .max_qp_rd_atom = 4,
			       .max_qp_init_rd_atom = 4, .phys_port_cnt = 1,
			       .device_cap_flags = IBV_DEVICE_MEM_MGT_EXTENSIONS },
		.odp_caps.general_caps = context->device == &devices[0] ? IBV_ODP_SUPPORT : 0,
	};
	return 0;
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *attr, size_t size)
{
	*attr = (struct ibv_port_attr){ IBV_PORT_ACTIVE, IBV_MTU_4096, IBV_MTU_4096, .gid_tbl_len = 1,
					.max_msg_sz = 1 << 30, .pkey_tbl_len = 1, .lid = LID,
					.link_layer = IBV_LINK_LAYER_INFINIBAND };
	return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room,
			     uint32_t flags, size_t size)
{
	entries[0] = (struct ibv_gid_entry){ { .raw = { 0xfe, 0x80, [15] = 1 } }, .port_num = 1 };
	return 1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key)
{
	return *key = htobe16(0x8001), 0;
}

/* The default version is of the future, so only a caller that names its version survives. */
__asm__(".symver list_now, ibv_get_device_list@IBVERBS_1.1");
__asm__(".symver list_later, ibv_get_device_list@@IBVERBS_9.9");

void list_later(void) { abort(); }

struct ibv_device **list_now(int *count)
{
	static struct ibv_device *list[] = { &devices[0], &devices[1], NULL };

	return *count = 2, list;
}

void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct context *context = calloc(1, sizeof(*context));

	context->verbs = (struct verbs_context){
		.query_port = query_port, .query_device_ex = query_device, .sz = sizeof(context->verbs),
		.context = { device, { .poll_cq = poll_cq, .req_notify_cq = arm, .post_send = post_send,
				       .post_recv = post_recv },
			     .async_fd = eventfd(0, EFD_CLOEXEC), .num_comp_vectors = 1,
			     .abi_compat = __VERBS_ABI_IS_EXTENDED },
	};
	return &context->verbs.context;
}

int ibv_close_device(struct ibv_context *context)
{
	for (int slot = 0; slot < SLOTS; slot++)
		assert(!of(context)->mrs[slot] && !of(context)->qps[slot]);
	close(context->async_fd);
	return free(of(context)), 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	eventfd_t count;

	if (eventfd_read(context->async_fd, &count))
		return -1;
	*event = of(context)->event;
	((struct qp *)event->element.qp)->unacknowledged++;
	return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) { ((struct qp *)event->element.qp)->unacknowledged--; }

/* Memory. */

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = calloc(1, sizeof(*pd));

	return pd->context = context, pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t length, uint64_t iova, unsigned access)
{
	struct mr *mr = malloc(sizeof(*mr));
	unsigned key = ++of(pd->context)->last_key;

	*mr = (struct mr){ { pd->context, pd, start, length, .lkey = key, .rkey = key }, start, iova, access };
	return &(of(pd->context)->mrs[key] = mr)->mr;
}

#ifndef TOO_OLD
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd,
				 int access)
{
	struct stat file;
	char *bytes;

	if (pd->context->device == &devices[1])
		return fail(EOPNOTSUPP);
	if (fstat(fd, &file))
		return NULL;
	if (offset + length > (uint64_t)file.st_size)
		return fail(EINVAL);
	bytes = mmap(NULL, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	return ibv_reg_mr_iova2(pd, bytes + offset, length, iova, access);
}
#endif

int ibv_dereg_mr(struct ibv_mr *mr)
{
	of(mr->context)->mrs[mr->lkey] = NULL;
	return free(mr), 0;
}

/* Queues. */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = malloc(sizeof(*channel));

	*channel = (struct ibv_comp_channel){ context, eventfd(0, EFD_CLOEXEC) };
	return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd), free(channel), 0; }

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *token,
			     struct ibv_comp_channel *channel, int vector)
{
	struct cq *cq = calloc(1, sizeof(*cq));

	cq->cq = (struct ibv_cq){ context, channel, token, .cqe = entries };
	return &cq->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct qp *qp;

	if (attr->qp_type != IBV_QPT_RC)
		return fail(EOPNOTSUPP);
	if (attr->cap.max_inline_data > MAX_INLINE)
		return fail(EINVAL);
	qp = calloc(1, sizeof(*qp));
	qp->qp = (struct ibv_qp){ pd->context, attr->qp_context, pd, attr->send_cq, attr->recv_cq,
				  .qp_num = ++of(pd->context)->last_number };
	return &(of(pd->context)->qps[qp->qp.qp_num] = qp)->qp;
}

int ibv_modify_qp(struct ibv_qp *on, struct ibv_qp_attr *attr, int mask)
{
	struct qp *qp = (struct qp *)on;

	if (mask & IBV_QP_AV)
		qp->attr = *attr;
	if (mask & IBV_QP_STATE)
		qp->attr.qp_state = on->state = attr->qp_state;
	return flush_receives(qp), 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *made_with)
{
	return *attr = ((struct qp *)qp)->attr, 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	assert(((struct qp *)qp)->unacknowledged == 0);
	of(qp->context)->qps[qp->qp_num] = NULL;
	return free(qp), 0;
}

/* What these adapters lack. */

int lacks(void) { return errno = EOPNOTSUPP; }

#define LACKS(name) __asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", lacks");

LACKS(ibv_resize_cq) LACKS(ibv_get_cq_event) LACKS(ibv_ack_cq_events) LACKS(ibv_create_srq)
LACKS(ibv_modify_srq) LACKS(ibv_query_srq) LACKS(ibv_destroy_srq) LACKS(ibv_create_ah)
LACKS(ibv_destroy_ah) LACKS(ibv_attach_mcast) LACKS(ibv_detach_mcast)
