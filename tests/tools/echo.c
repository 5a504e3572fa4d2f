/* A libibverbs peer that answers one message, to a queue pair of the same device and GID.
 *
 *     echo DEVICE RC|UC|UD GID_INDEX PEER_QP_NUMBER PEER_PSN
 *
 * It prints its queue pair's number when it is ready, and then the message's immediate data and
 * length. The answer is the message backwards, with the immediate data 0x89abcdef. Its PSN is 0,
 * and the path MTU is 1024.
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROOM = 1 << 14, QKEY = 0x1234abcd };

#define MUST(condition) \
	do { \
		if (!(condition)) { \
			perror(#condition); \
			exit(1); \
		} \
	} while (0)

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **device = ibv_get_device_list(NULL);
	MUST(device);
	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	MUST(*device);
	return ibv_open_device(*device);
}

static void bring_up(struct ibv_qp *qp, int gid_index, uint32_t peer, uint32_t peer_psn)
{
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qkey = QKEY,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = peer,
		.rq_psn = peer_psn,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh = { .sgid_index = gid_index, .hop_limit = 1 } },
		.timeout = 18,
		.retry_cnt = 6,
		.rnr_retry = 6,
	};
	MUST(!ibv_query_gid(qp->context, 1, gid_index, &attr.ah_attr.grh.dgid));

	int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT, rtr = 0, rts = IBV_QP_SQ_PSN;
	if (qp->qp_type == IBV_QPT_UD) {
		init |= IBV_QP_QKEY;
	} else {
		init |= IBV_QP_ACCESS_FLAGS;
		rtr |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	}
	if (qp->qp_type == IBV_QPT_RC) {
		rtr |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		rts |= IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
	}
	const int masks[] = { [IBV_QPS_INIT] = init, [IBV_QPS_RTR] = rtr, [IBV_QPS_RTS] = rts };
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
}

static struct ibv_wc next_success(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	int count;
	while (!(count = ibv_poll_cq(cq, 1, &wc)))
		usleep(1000);
	MUST(count == 1 && wc.status == IBV_WC_SUCCESS);
	return wc;
}

int main(int argc, char **argv)
{
	MUST(argc == 6);
	alarm(60);
	enum ibv_qp_type type = !strcmp(argv[2], "UD") ? IBV_QPT_UD :
				!strcmp(argv[2], "UC") ? IBV_QPT_UC : IBV_QPT_RC;

	static _Alignas(struct ibv_grh) char memory[2 * ROOM];
	char *in = memory, *out = memory + ROOM;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	MUST(context = open_device(argv[1]));
	MUST(pd = ibv_alloc_pd(context));
	MUST(mr = ibv_reg_mr(pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE));
	MUST(cq = ibv_create_cq(context, 4, NULL, NULL, 0));
	struct ibv_qp_init_attr shape = {
		.qp_type = type,
		.send_cq = cq,
		.recv_cq = cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	MUST(qp = ibv_create_qp(pd, &shape));
	bring_up(qp, atoi(argv[3]), atoi(argv[4]), atoi(argv[5]));

	struct ibv_sge piece = { (uintptr_t)in, ROOM, mr->lkey };
	struct ibv_recv_wr receive = { .sg_list = &piece, .num_sge = 1 }, *bad_receive;
	MUST(!ibv_post_recv(qp, &receive, &bad_receive));
	printf("%u\n", qp->qp_num);
	fflush(stdout);

	struct ibv_wc wc = next_success(cq);
	MUST(wc.wc_flags & IBV_WC_WITH_IMM);
	uint32_t length = wc.byte_len - (type == IBV_QPT_UD ? sizeof(struct ibv_grh) : 0);
	printf("%#x %u\n", ntohl(wc.imm_data), length);
	for (uint32_t i = 0; i < length; i++)
		out[i] = in[wc.byte_len - 1 - i];

	piece = (struct ibv_sge){ (uintptr_t)out, length, mr->lkey };
	struct ibv_send_wr answer = {
		.opcode = IBV_WR_SEND_WITH_IMM,
		.send_flags = IBV_SEND_SIGNALED,
		.imm_data = htonl(0x89abcdef),
		.sg_list = &piece,
		.num_sge = 1,
	}, *bad_answer;
	if (type == IBV_QPT_UD) {
		MUST(answer.wr.ud.ah = ibv_create_ah_from_wc(pd, &wc, (struct ibv_grh *)in, 1));
		answer.wr.ud.remote_qpn = wc.src_qp;
		answer.wr.ud.remote_qkey = QKEY;
	}
	MUST(!ibv_post_send(qp, &answer, &bad_answer));
	next_success(cq);
	return 0;
}
