/* The data path of the stream and ping-pong patterns.
 *
 * A pattern runs on a thread of its own, and never reads a timer or returns to Python on the way.
 * The calling thread sleeps in loop_wait, and wakes for signals, ticks and deadlines. */

#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/types.h>
#include <time.h>
#include <unistd.h>

#include "../verbs/abi.h"
#include "loop.h"

/* With constant arguments, each caller gets a copy without the branches that it does not need. */
#define SPECIALISED static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

enum { POLL_BATCH = 16, EVENT_PATIENCE_MS = 20 };
static const uint64_t RECEIVE_BIT = UINT64_C(1) << LOOP_RECEIVE_SHIFT;
static const uint64_t ENDLESS = UINT64_MAX;

struct loop_thread {
    pthread_t id;
    int finished; /* an eventfd */
    cpu_set_t processors;
    bool pinned;
    bool armed[2]; /* whether the send and the receive queue will raise an event */
};

static uint64_t nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_RAW, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static inline uint64_t cycles(void)
{
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t count;
    __asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(count));
    return count;
#else
    return nanoseconds();
#endif
}

static bool fail(struct loop *loop, int failure, int status)
{
    loop->failure = failure;
    loop->error_number = status == -1 ? errno : abs(status);
    return false;
}

static inline uint64_t next_offset(const struct loop *loop, uint64_t offset)
{
    offset += loop->stride;
    return offset == loop->wrap ? 0 : offset;
}

/* Receiving and polling */

static inline bool post_receive(struct loop *loop, struct loop_lane *lane)
{
    struct ibv_recv_wr *refused;
    lane->inbox_piece.addr = lane->inbox + lane->inbox_offset;
    lane->inbox_offset = next_offset(loop, lane->inbox_offset);
    int status = lane->post_receive(lane->receive_queue, &lane->receive, &refused);
    if (UNLIKELY(status))
        return fail(loop, LOOP_RECEIVE_REFUSED, status);
    lane->receives_posted++;
    return true;
}

/* Takes in up to `most` completions. Returns how many, or -1 after a failure. */
SPECIALISED int harvest(struct loop *loop, struct ibv_cq *cq, int most, bool stamps)
{
    struct ibv_wc entries[POLL_BATCH];
    int count = cq->context->ops.poll_cq(cq, most, entries);
    if (count <= 0)
        return count == 0 ? 0 : (fail(loop, LOOP_POLL_FAILED, count), -1);

    uint64_t now = stamps ? cycles() : 0, completed = loop->completed, received = 0;
    for (const struct ibv_wc *entry = entries; entry < entries + count; entry++) {
        uint64_t index = (entry->wr_id & ~RECEIVE_BIT) >> LOOP_LANE_SHIFT;
        if (UNLIKELY(entry->status || index >= loop->lane_count)) {
            loop->bad_completion = *entry;
            fail(loop, LOOP_BAD_COMPLETION, 0);
            break;
        }
        struct loop_lane *lane = &loop->lanes[index];
        if (entry->wr_id & RECEIVE_BIT) {
            if (UNLIKELY(!loop->first_receive))
                loop->first_receive = cycles();
            received++;
            lane->receives_used++;
            if (lane->receives_posted < loop->iterations && !post_receive(loop, lane))
                break;
            continue;
        }
        /* A completion stands for the unsignalled requests before it too. */
        uint32_t messages = (uint32_t)entry->wr_id + 1 - (uint32_t)lane->completed;
        lane->completed += messages;
        completed += messages;
        if (stamps) {
            loop->completion_stamps[loop->completions_stamped] = now;
            loop->completion_counts[loop->completions_stamped++] = completed;
        }
    }
    loop->completed = completed;
    if (received)
        loop->received += received;
    return UNLIKELY(loop->failure) ? -1 : count;
}

/* Sleeps until one of the queues has news. It only arms those that are not armed, since a
 * completion that came before would raise no event: the caller polls, and calls again. */
static void await_event(struct loop *loop, bool sends, bool receives)
{
    struct ibv_cq *queues[2] = {sends ? loop->send_cq : NULL, receives ? loop->receive_cq : NULL};
    struct pollfd watched[2] = {{.fd = -1}, {.fd = -1}};
    bool *armed = loop->thread->armed, may_sleep = true;
    if (loop->send_cq == loop->receive_cq) {
        queues[0] = loop->send_cq;
        queues[1] = NULL;
    }
    for (int i = 0; i < 2; i++) {
        if (!queues[i])
            continue;
        if (!queues[i]->channel)
            return;
        watched[i] = (struct pollfd){.fd = queues[i]->channel->fd, .events = POLLIN};
        if (!armed[i]) {
            armed[i] = queues[i]->context->ops.req_notify_cq(queues[i], 0) == 0;
            may_sleep = false;
        }
    }
    if (!may_sleep || poll(watched, 2, EVENT_PATIENCE_MS) <= 0)
        return;
    for (int i = 0; i < 2; i++) {
        struct ibv_cq *which;
        void *context;
        if (watched[i].revents && loop->get_event(queues[i]->channel, &which, &context) == 0) {
            loop->ack_events(which, 1);
            armed[i] = false;
        }
    }
}

/* The stream */

/* Posts to one lane until its window is full. */
SPECIALISED bool fill(struct loop *loop, struct loop_lane *lane, uint64_t tag, uint32_t list,
                      bool moves, uint64_t **stamp)
{
    struct ibv_qp *qp = lane->qp;
    struct ibv_send_wr *requests = lane->requests, *refused;
    uint64_t posted = lane->posted, offset = lane->offset, last = lane->limit - 1;
    uint64_t end = lane->completed + loop->depth;
    uint32_t until_signal = lane->until_signal;
    uint32_t quiet = requests->send_flags & ~IBV_SEND_SIGNALED;
    int status = 0;
    if (end > lane->limit)
        end = lane->limit;

    while (posted + list <= end) {
        for (uint32_t i = 0; i < list; i++) {
            struct ibv_send_wr *request = &requests[i];
            request->wr_id = tag | (uint32_t)(posted + i);
            request->send_flags = quiet;
            if (--until_signal == 0 || posted + i == last) {
                until_signal = loop->signal_every;
                request->send_flags = quiet | IBV_SEND_SIGNALED;
            }
            if (moves) {
                request->sg_list->addr = lane->local + offset;
                if (loop->moves_remote)
                    request->wr.rdma.remote_addr = lane->remote + offset;
                offset = next_offset(loop, offset);
            }
        }
        if (stamp)
            *(*stamp)++ = cycles();
        status = qp->context->ops.post_send(qp, requests, &refused);
        if (UNLIKELY(status))
            break;
        posted += list;
    }
    lane->posted = posted;
    lane->offset = offset;
    lane->until_signal = until_signal;
    return status == 0 || fail(loop, LOOP_SEND_REFUSED, status);
}

/* Cuts every lane short, and returns the messages in all. A lane's last must be signalled. */
static uint64_t cut_short(struct loop *loop)
{
    uint64_t total = 0;
    for (struct loop_lane *lane = loop->lanes; lane < loop->lanes + loop->lane_count; lane++) {
        lane->limit = lane->posted + (lane->until_signal != loop->signal_every);
        total += lane->limit;
    }
    return total;
}

SPECIALISED void stream_with(struct loop *loop, uint32_t list, bool moves, bool stamps)
{
    bool endless = loop->iterations == ENDLESS, draining = false;
    bool events = loop->send_cq->channel || loop->receive_cq->channel;
    uint64_t total = endless ? ENDLESS : loop->iterations * loop->lane_count;
    uint64_t to_send = loop->sends ? total : 0, to_receive = loop->receives ? total : 0;
    uint64_t *stamp = loop->post_stamps;

    loop->began = cycles();
    while (loop->completed < to_send || loop->received < to_receive) {
        uint64_t completed = loop->completed, received = loop->received;
        bool sending = completed < to_send, receiving = loop->receives;
        if (UNLIKELY(loop->order)) {
            if (loop->order == LOOP_ABORT)
                return;
            if (!draining) {
                draining = true;
                to_send = loop->sends ? cut_short(loop) : 0;
                to_receive = 0;
                continue;
            }
        }
        if (sending) {
            for (uint64_t index = 0; index < loop->lane_count; index++) {
                uint64_t tag = index << LOOP_LANE_SHIFT;
                if (!fill(loop, &loop->lanes[index], tag, list, moves, stamps ? &stamp : NULL))
                    return;
            }
            if (harvest(loop, loop->send_cq, POLL_BATCH, stamps) < 0)
                return;
        }
        if (receiving && harvest(loop, loop->receive_cq, POLL_BATCH, stamps) < 0)
            return;

        bool sent = loop->completed != completed, got = loop->received != received;
        if (sent && (draining || loop->completed == to_send))
            loop->last_completion = cycles();
        if (got && (endless || draining || loop->received == to_receive))
            loop->last_receive = cycles();
        if (UNLIKELY(events) && !sent && !got)
            await_event(loop, sending, receiving);
    }
}

static void stream(struct loop *loop)
{
    bool moves = loop->wrap != loop->stride, stamps = loop->post_stamps;
    if (loop->post_list > 1)
        stream_with(loop, loop->post_list, moves, stamps);
    else if (stamps)
        stream_with(loop, 1, moves, true);
    else if (moves)
        stream_with(loop, 1, true, false);
    else
        stream_with(loop, 1, false, false);
}

/* The ping-pong */

static inline uint64_t bucket(uint64_t gap)
{
    int shift = 63 - __builtin_clzll(gap | 1) - LOOP_BUCKET_BITS;
    return shift <= 0 ? gap : ((uint64_t)shift << LOOP_BUCKET_BITS) + (gap >> shift);
}

/* Waits for the peer's message `number`, from 1. False if the loop must end. */
SPECIALISED bool await_message(struct loop *loop, int kind, uint64_t number)
{
    if (kind == LOOP_SPINS) {
        while (*loop->incoming_mark != (uint8_t)number)
            if (UNLIKELY(loop->order))
                return false;
        if (UNLIKELY(number == 1))
            loop->first_receive = cycles();
        loop->received = number;
        return true;
    }
    while (loop->received < number) {
        int count = harvest(loop, loop->receive_cq, 1, false);
        if (UNLIKELY(count < 0 || loop->order))
            return false;
        if (UNLIKELY(loop->receive_cq->channel) && !count)
            await_event(loop, false, true);
    }
    return true;
}

SPECIALISED bool await_completion(struct loop *loop, uint64_t number)
{
    while (loop->completed < number) {
        int count = harvest(loop, loop->send_cq, 1, false);
        if (UNLIKELY(count < 0 || loop->order == LOOP_ABORT))
            return false;
        if (UNLIKELY(loop->send_cq->channel) && !count)
            await_event(loop, true, false);
    }
    return true;
}

SPECIALISED void ping_pong(struct loop *loop, int kind)
{
    struct loop_lane *lane = loop->lanes;
    struct ibv_qp *qp = lane->qp;
    struct ibv_send_wr *request = lane->requests, *refused;
    bool answers = kind != LOOP_FETCHES && !loop->starts;
    bool is_answered = kind != LOOP_FETCHES && loop->starts;
    uint64_t iterations = loop->iterations, *stamps = loop->post_stamps, previous = 0;

    loop->began = cycles();
    for (uint64_t sent = 0; sent < iterations && !loop->order; sent++) {
        if (answers && !await_message(loop, kind, sent + 1))
            break;
        if (stamps) {
            stamps[sent] = cycles();
        } else if (loop->histogram) {
            uint64_t now = cycles();
            loop->histogram[bucket(now - previous)] += sent > 0;
            previous = now;
        }
        if (kind == LOOP_SPINS)
            *loop->outgoing_mark = (uint8_t)(sent + 1);
        request->wr_id = (uint32_t)sent;
        int status = qp->context->ops.post_send(qp, request, &refused);
        if (UNLIKELY(status)) {
            fail(loop, LOOP_SEND_REFUSED, status);
            break;
        }
        lane->posted = sent + 1;
        if (!await_completion(loop, sent + 1))
            break;
        if (is_answered && !await_message(loop, kind, sent + 1))
            break;
    }
    loop->last_completion = cycles();
}

/* The thread */

static void *run(void *argument)
{
    struct loop *loop = argument;
    struct loop_thread *thread = loop->thread;
    if (thread->pinned)
        sched_setaffinity(0, sizeof thread->processors, &thread->processors);
    switch (loop->kind) {
    case LOOP_STREAM: stream(loop); break;
    case LOOP_FETCHES: ping_pong(loop, LOOP_FETCHES); break;
    case LOOP_MESSAGES: ping_pong(loop, LOOP_MESSAGES); break;
    case LOOP_SPINS: ping_pong(loop, LOOP_SPINS); break;
    }
    eventfd_write(thread->finished, 1);
    return NULL;
}

/* The thread begins on the caller's processor, which is about to be free and has warm caches.
 * Elsewhere it might queue behind a spinning peer. */
static void begin_here(struct loop_thread *thread, pthread_attr_t *attributes)
{
    cpu_set_t here;
    int processor = sched_getcpu();
    if (processor < 0 || sched_getaffinity(0, sizeof thread->processors, &thread->processors))
        return;
    CPU_ZERO(&here);
    CPU_SET(processor, &here);
    thread->pinned = pthread_attr_setaffinity_np(attributes, sizeof here, &here) == 0;
}

static void forget_thread(struct loop *loop)
{
    close(loop->thread->finished);
    free(loop->thread);
    loop->thread = NULL;
}

static bool start(struct loop *loop)
{
    struct loop_thread *thread = loop->thread = calloc(1, sizeof *thread);
    if (!thread)
        return fail(loop, LOOP_NO_THREAD, ENOMEM);
    thread->finished = eventfd(0, EFD_CLOEXEC);
    int status = thread->finished < 0 ? errno : 0;
    if (status == 0) {
        /* Signals are for the calling thread, but for the faults that this one may cause. */
        sigset_t blocked, before;
        pthread_attr_t attributes;
        sigfillset(&blocked);
        sigdelset(&blocked, SIGSEGV);
        sigdelset(&blocked, SIGBUS);
        pthread_attr_init(&attributes);
        begin_here(thread, &attributes);
        pthread_sigmask(SIG_SETMASK, &blocked, &before);
        status = pthread_create(&thread->id, &attributes, run, loop);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&attributes);
    }
    if (status)
        forget_thread(loop);
    return status == 0 || fail(loop, LOOP_NO_THREAD, status);
}

/* What Python calls */

size_t loop_size(void)
{
    return sizeof(struct loop) + sizeof(struct loop_lane);
}

/* The two clocks at one instant: the tightest of a few tries. */
struct loop_instant loop_now(void)
{
    struct loop_instant best = {0, 0};
    uint64_t narrowest = UINT64_MAX;
    for (int try = 0; try < 8; try++) {
        uint64_t before = cycles(), time = nanoseconds(), width = cycles() - before;
        if (width < narrowest) {
            narrowest = width;
            best = (struct loop_instant){before + width / 2, time};
        }
    }
    return best;
}

struct loop_reading loop_read(const struct loop *loop)
{
    return (struct loop_reading){cycles(), loop->completed, loop->received};
}

int loop_post_receives(struct loop *loop, uint32_t lane, uint64_t count)
{
    while (count-- && post_receive(loop, &loop->lanes[lane]))
        continue;
    return !loop->failure;
}

/* Starts the loop if need be, and waits for its end, a signal or the time. True if it ended. */
int loop_wait(struct loop *loop, double seconds)
{
    if (!loop->thread && !start(loop))
        return true;
    struct pollfd finished = {.fd = loop->thread->finished, .events = POLLIN};
    struct timespec patience = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    if (ppoll(&finished, 1, &patience, NULL) <= 0)
        return false;
    loop_abort(loop);
    return true;
}

/* After this the loop touches nothing. */
void loop_abort(struct loop *loop)
{
    if (!loop->thread)
        return;
    loop->order = LOOP_ABORT;
    pthread_join(loop->thread->id, NULL);
    forget_thread(loop);
}
