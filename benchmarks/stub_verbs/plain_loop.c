/* The plainest C loops that do a pattern's work, as a yardstick. Each returns its seconds.
 * They run on a queue pair that the caller has connected. */

#include <infiniband/verbs.h>
#include <stdlib.h>
#include <time.h>

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* A window of `depth` writes, with every `signal_every`-th signalled; that divides `count`. */
double plain_stream(struct ibv_qp *qp, uint64_t count, uint64_t depth, uint64_t signal_every)
{
    struct ibv_sge piece = {.length = 8};
    struct ibv_send_wr request = {.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE};
    struct ibv_send_wr *refused;
    struct ibv_wc done[16];
    uint64_t posted = 0, completed = 0, unsignalled = 0;
    double start = now();
    while (completed < count) {
        for (; posted < count && posted < completed + depth; posted++) {
            if (++unsignalled == signal_every)
                unsignalled = 0;
            request.wr_id = posted;
            request.send_flags = unsignalled ? 0 : IBV_SEND_SIGNALED;
            if (ibv_post_send(qp, &request, &refused))
                abort();
        }
        int found = ibv_poll_cq(qp->send_cq, 16, done);
        for (int i = 0; i < found; i++) {
            if (done[i].status)
                abort();
            completed += signal_every;
        }
    }
    return now() - start;
}

/* One read at a time, with the time of each post. */
double plain_ping_pong(struct ibv_qp *qp, uint64_t count, uint64_t *stamps)
{
    struct ibv_sge piece = {.length = 8};
    struct ibv_send_wr request = {.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_READ,
                                  .send_flags = IBV_SEND_SIGNALED};
    struct ibv_send_wr *refused;
    struct ibv_wc done;
    double start = now();
    for (uint64_t posted = 0; posted < count; posted++) {
#ifdef __x86_64__
        stamps[posted] = __builtin_ia32_rdtsc();
#else
        stamps[posted] = now() * 1e9;
#endif
        if (ibv_post_send(qp, &request, &refused))
            abort();
        while (ibv_poll_cq(qp->send_cq, 1, &done) == 0)
            continue;
        if (done.status)
            abort();
    }
    return now() - start;
}
