/* Moves bytes from one device buffer to another by RDMA write, and checks them.
 * Usage: gpudirect peermem|dmabuf|freed|inline */
#include <errno.h>
#include <infiniband/verbs.h>
#include <musa.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REQUIRE(condition) \
    if (!(condition)) exit((printf("failed: %s: %s\n", #condition, strerror(errno)), 1))

/* The region starts inside a page, as users' often do. */
enum { ALLOCATED = 1 << 16, LEAD = 4096 + 40, BYTES = 20000, GID_INDEX = 1 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_mr *register_buffer(struct ibv_pd *pd, MUdeviceptr base, int dma_buf) {
    if (!dma_buf) return ibv_reg_mr(pd, (void *)(base + LEAD), BYTES, ACCESS);
    int file;
    REQUIRE(!muMemGetHandleForAddressRange(&file, base, ALLOCATED,
                                           MU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    REQUIRE(!ibv_reg_dmabuf_mr(pd, LEAD, ALLOCATED, base + LEAD, file, ACCESS));
    struct ibv_mr *region = ibv_reg_dmabuf_mr(pd, LEAD, BYTES, base + LEAD, file, ACCESS);
    close(file);
    return region;
}

static struct ibv_qp *loopback_pair(struct ibv_pd *pd, struct ibv_cq *cq) {
    struct ibv_qp_init_attr shape = {
        .send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 64}, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &shape);
    REQUIRE(qp);
    struct ibv_qp_attr to = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ACCESS,
        .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num, .timeout = 18, .retry_cnt = 7,
        .ah_attr = {.is_global = 1, .port_num = 1, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}}};
    REQUIRE(!ibv_query_gid(pd->context, 1, GID_INDEX, &to.ah_attr.grh.dgid));
    REQUIRE(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    to.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                           IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    to.qp_state = IBV_QPS_RTS;
    REQUIRE(!ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                           IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
    return qp;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 2);
    int dma_buf = !strcmp(argv[1], "dmabuf"), as_inline = !strcmp(argv[1], "inline");
    static unsigned char sent[BYTES], received[ALLOCATED];
    for (int i = 0; i < BYTES; ++i) sent[i] = i % 251;
    MUcontext context;
    MUdeviceptr source, target;
    REQUIRE(!muInit(0) && !muCtxCreate(&context, 0, 0));
    REQUIRE(!muMemAlloc(&source, ALLOCATED) && !muMemAlloc(&target, ALLOCATED));
    REQUIRE(!muMemcpyHtoD(source + LEAD, sent, BYTES));
    if (!strcmp(argv[1], "freed")) muMemFree(source);

    struct ibv_device **devices = ibv_get_device_list(NULL);
    REQUIRE(devices && devices[0]);
    struct ibv_context *nic = ibv_open_device(devices[0]);
    struct ibv_pd *pd = ibv_alloc_pd(nic);
    struct ibv_cq *cq = ibv_create_cq(nic, 4, NULL, NULL, 0);
    struct ibv_mr *host = ibv_reg_mr(pd, sent, BYTES, ACCESS);
    struct ibv_mr *from = register_buffer(pd, source, dma_buf);
    REQUIRE(host && from);
    struct ibv_mr *to = register_buffer(pd, target, dma_buf);
    REQUIRE(to);

    struct ibv_sge piece = {source + LEAD, as_inline ? 8 : BYTES, from->lkey};
    struct ibv_send_wr *bad, request = {
        .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE,
        .send_flags = IBV_SEND_SIGNALED | (as_inline ? IBV_SEND_INLINE : 0),
        .wr.rdma = {target + LEAD, to->rkey}};
    REQUIRE(!ibv_post_send(loopback_pair(pd, cq), &request, &bad));
    struct ibv_wc completion;
    while (!ibv_poll_cq(cq, 1, &completion)) usleep(100);
    REQUIRE(completion.status == IBV_WC_SUCCESS);

    REQUIRE(!muMemcpyDtoH(received, target, ALLOCATED));
    REQUIRE(!memcmp(received + LEAD, sent, BYTES));
    REQUIRE(received[LEAD - 1] == 0xff && received[LEAD + BYTES] == 0xff);
    REQUIRE(!ibv_dereg_mr(from) && !ibv_dereg_mr(to) && !ibv_dereg_mr(host));
    puts("bytes arrived");
}
