// Streams and events, whose handles are the driver's own.
#include <memory>

#include "runtime.hpp"

using namespace musart;

musaError_t musaStreamCreate(musaStream_t *stream) { return forward(muStreamCreate, stream, 0); }

musaError_t musaStreamCreateWithFlags(musaStream_t *stream, unsigned flags) {
    return forward(muStreamCreate, stream, flags);
}

musaError_t musaStreamCreateWithPriority(musaStream_t *stream, unsigned flags, int priority) {
    return forward(muStreamCreateWithPriority, stream, flags, priority);
}

musaError_t musaStreamGetFlags(musaStream_t stream, unsigned *flags) {
    return forward(muStreamGetFlags, stream, flags);
}

musaError_t musaStreamGetPriority(musaStream_t stream, int *priority) {
    return forward(muStreamGetPriority, stream, priority);
}

musaError_t musaStreamDestroy(musaStream_t stream) { return forward(muStreamDestroy, stream); }
musaError_t musaStreamSynchronize(musaStream_t stream) {
    return forward(muStreamSynchronize, stream);
}
musaError_t musaStreamQuery(musaStream_t stream) { return forward(muStreamQuery, stream); }

musaError_t musaStreamWaitEvent(musaStream_t stream, musaEvent_t event, unsigned flags) {
    return forward(muStreamWaitEvent, stream, event, flags);
}

musaError_t musaLaunchHostFunc(musaStream_t stream, musaHostFn_t function, void *data) {
    return forward(muLaunchHostFunc, stream, function, data);
}

musaError_t musaStreamAddCallback(musaStream_t stream, musaStreamCallback_t callback, void *data,
                                  unsigned flags) {
    struct Pending {
        musaStream_t stream;
        musaStreamCallback_t callback;
        void *data;
    };
    return call_in_context([&] {
        require(callback && !flags);
        // The callback frees its own record, so a graph must not replay it.
        MUstreamCaptureStatus status;
        check(muStreamIsCapturing(stream, &status));
        require(status == MU_STREAM_CAPTURE_STATUS_NONE, musaErrorStreamCaptureUnsupported);
        auto run = [](void *erased) {
            std::unique_ptr<Pending> pending(static_cast<Pending *>(erased));
            pending->callback(pending->stream, musaSuccess, pending->data);
        };
        std::unique_ptr<Pending> pending(new Pending{stream, callback, data});
        check(muLaunchHostFunc(stream, run, pending.get()));
        pending.release();
    });
}

musaError_t musaEventCreate(musaEvent_t *event) { return forward(muEventCreate, event, 0); }

musaError_t musaEventCreateWithFlags(musaEvent_t *event, unsigned flags) {
    return forward(muEventCreate, event, flags);
}

musaError_t musaEventRecord(musaEvent_t event, musaStream_t stream) {
    return forward(muEventRecord, event, stream);
}

musaError_t musaEventQuery(musaEvent_t event) { return forward(muEventQuery, event); }
musaError_t musaEventSynchronize(musaEvent_t event) { return forward(muEventSynchronize, event); }
musaError_t musaEventDestroy(musaEvent_t event) { return forward(muEventDestroy, event); }

musaError_t musaEventElapsedTime(float *milliseconds, musaEvent_t start, musaEvent_t end) {
    return forward(muEventElapsedTime, milliseconds, start, end);
}
