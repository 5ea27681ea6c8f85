/* The parts of the driver API that the runtime does not reach. Usage: driver_api IMAGE */
#include <musa.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition) \
    if (!(condition)) exit((printf("line %d: %s\n", __LINE__, #condition), 1))

static MUcontext context;

static unsigned word_at(MUdeviceptr at) {
    unsigned word;
    REQUIRE(!muMemcpyDtoH(&word, at, sizeof word));
    return word;
}

static void use_handle_from(int pipe) {
    MUipcMemHandle handle;
    MUdeviceptr shared;
    REQUIRE(read(pipe, &handle, sizeof handle) == sizeof handle);
    REQUIRE(!muInit(0) && !muCtxCreate(&context, 0, 1));
    REQUIRE(!muIpcOpenMemHandle(&shared, handle, MU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    REQUIRE(word_at(shared) == 41);
    REQUIRE(!muMemsetD32(shared + 4, 42, 1) && !muIpcCloseMemHandle(shared));
    exit(0);
}

static void *add_from_a_thread(void *arguments) {
    REQUIRE(!muCtxSetCurrent(context));
    for (int i = 0; i < 100; ++i) {
        MUfunction add = *(MUfunction *)((void **)arguments)[2];
        REQUIRE(!muLaunchKernel(add, 1, 1, 1, 64, 1, 1, 0, MU_STREAM_PER_THREAD, arguments, NULL));
        REQUIRE(!muStreamSynchronize(MU_STREAM_PER_THREAD));
    }
    return NULL;
}

static void launches(const char *image, MUdeviceptr cell) {
    MUmodule module;
    MUfunction add;
    REQUIRE(!muModuleLoad(&module, image) && !muModuleGetFunction(&add, module, "add"));
    struct { char amount; MUdeviceptr to; } packed = {3, cell};
    size_t bytes = sizeof packed;
    void *extra[] = {MU_LAUNCH_PARAM_BUFFER_POINTER, &packed, MU_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                     MU_LAUNCH_PARAM_END};
    REQUIRE(!muMemsetD32(cell, 0, 1) && !muLaunchKernel(add, 2, 1, 1, 5, 1, 1, 0, NULL, NULL, extra));
    REQUIRE(word_at(cell) == 30);

    void *arguments[] = {&packed.amount, &cell, &add};
    pthread_t threads[2];
    for (int i = 0; i < 2; ++i) pthread_create(&threads[i], NULL, add_from_a_thread, arguments);
    for (int i = 0; i < 2; ++i) pthread_join(threads[i], NULL);
    REQUIRE(word_at(cell) == 30 + 2 * 100 * 64 * 3);
    REQUIRE(!muModuleUnload(module));
    REQUIRE(muLaunchKernel(add, 1, 1, 1, 1, 1, 1, 0, NULL, arguments, NULL) == MUSA_ERROR_INVALID_HANDLE);
}

static void accounts(void) {
    size_t before, after, total;
    MUcontext other;
    MUdeviceptr huge;
    REQUIRE(!muMemGetInfo(&before, &total) && total == 85813358592);
    REQUIRE(!muCtxCreate(&other, 0, 2) && !muMemAlloc(&huge, total));
    REQUIRE(!muMemGetInfo(&after, NULL) && after == 0);
    REQUIRE(word_at(huge + total - 4) == 0xffffffff);
    REQUIRE(!muCtxDestroy(other) && !muMemGetInfo(&after, NULL) && after == before);
    REQUIRE(muMemFree(huge) == MUSA_ERROR_INVALID_VALUE);
}

int main(int argc, char **argv) {
    int ends[2], status;
    REQUIRE(argc == 2 && !pipe(ends));
    if (!fork()) close(ends[1]), use_handle_from(ends[0]);

    MUdeviceptr memory;
    MUipcMemHandle handle;
    MUstream stream;
    REQUIRE(!muInit(0) && !muCtxCreate(&context, 0, 0) && !muMemAlloc(&memory, 16));
    REQUIRE(!muMemsetD32(memory, 41, 4) && !muCtxSynchronize() && !muIpcGetMemHandle(&handle, memory));
    REQUIRE(!muStreamCreate(&stream, MU_STREAM_NON_BLOCKING));
    REQUIRE(!muStreamWaitValue32(stream, memory + 4, 42, MU_STREAM_WAIT_VALUE_EQ));
    REQUIRE(!muStreamWriteValue64(stream, memory + 8, 43, 0));
    for (int poll = 0; poll < 3; ++poll) REQUIRE(muStreamQuery(stream) == MUSA_ERROR_NOT_READY);
    REQUIRE(write(ends[1], &handle, sizeof handle) == sizeof handle);
    REQUIRE(!muStreamSynchronize(stream) && word_at(memory + 8) == 43);
    REQUIRE(wait(&status) > 0 && status == 0);

    if (!fork()) exit(muCtxSynchronize() != MUSA_ERROR_NOT_INITIALIZED);
    REQUIRE(wait(&status) > 0 && status == 0);
    launches(argv[1], memory);
    accounts();
}
