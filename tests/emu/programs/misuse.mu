// Misuses the driver and the runtime, and prints the code that each case returns.
// With its names respelt this is a CUDA program too; see tests/emu/on_nvidia.py.
// Usage: misuse IMAGE, where IMAGE is this file's device code.
#include <musa.h>
#include <musa_runtime.h>
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

extern "C" __global__ void store(int *to) { *to = 1; }
extern "C" __global__ void __launch_bounds__(64) bounded() {}
extern "C" __global__ void asserts(int *to) { assert(!to); }
extern "C" __global__ void traps(int *) { __trap(); }
__device__ int variable[4];

constexpr size_t SIZE = 1 << 21, TOO_MUCH = size_t{1} << 46;
const char *image_path;
char *pageable, *pinned, text[64];
MUdeviceptr device, pointer;
MUcontext context, other;
MUstream stream, second;
MUevent event, later;
MUmodule module;
MUfunction function;
MUgraph graph;
MUipcMemHandle ipc;
int number;
size_t size;
float milliseconds;
void *anything;

MUdeviceptr as_device(const void *host) { return (MUdeviceptr)host; }
void *as_host(MUdeviceptr address) { return (void *)address; }

MUdeviceptr freed() {
    muMemAlloc(&pointer, 32 * SIZE);
    muMemFree(pointer);
    return pointer;
}

MUevent recorded(MUevent &made, unsigned flags, MUstream on = stream) {
    muEventCreate(&made, flags);
    muEventRecord(made, on);
    return made;
}

int launch(const char *name, dim3 grid, dim3 block, unsigned shared = 0, MUdeviceptr to = device) {
    void *arguments[] = {&to};
    muModuleGetFunction(&function, module, name);
    return muLaunchKernel(function, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared, stream,
                          arguments, nullptr);
}

int launch_packed(size_t bytes, bool also_pointers = false) {
    MUdeviceptr buffer[8] = {device};
    void *arguments[] = {buffer};
    void *extra[] = {MU_LAUNCH_PARAM_BUFFER_POINTER, buffer, MU_LAUNCH_PARAM_BUFFER_SIZE, &bytes,
                     MU_LAUNCH_PARAM_END};
    return muLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, also_pointers ? arguments : nullptr, extra);
}

int run(const char *name, MUdeviceptr to) { return launch(name, 1, 1, 0, to), muCtxSynchronize(); }
int capture(MUstreamCaptureMode mode = MU_STREAM_CAPTURE_MODE_GLOBAL) { return muStreamBeginCapture(stream, mode); }
int fork_capture() { return capture(), muStreamWaitEvent(second, recorded(event, 0), 0); }
int launch_error() { return musaGetLastError(); }

// A case that may leave the process unusable runs last in its process.
enum Setting { SHARED, ALONE, UNINITIALISED };
struct Case {
    const char *name;
    Setting setting;
    int (*run)();
};
#define CASE(name, setting, ...) {name, setting, []() -> int { return (__VA_ARGS__); }},

const Case CASES[] = {
    CASE("call before init", UNINITIALISED, muDeviceGetCount(&number))
    CASE("init with flags", UNINITIALISED, muInit(1))
    CASE("allocate with no context", UNINITIALISED, muInit(0), muMemAlloc(&pointer, 16))
    CASE("pop with no context", UNINITIALISED, muInit(0), muCtxPopCurrent(&other))
    CASE("release a context never retained", UNINITIALISED, muInit(0), muDevicePrimaryCtxRelease(0))
    CASE("name of an unknown error", SHARED, muGetErrorName(MUresult(998), (const char **)&anything))
    CASE("null result pointer", SHARED, muDeviceGetCount(nullptr))
    CASE("device ordinal too large", SHARED, muDeviceGet(&number, 99))
    CASE("negative device ordinal", SHARED, muDeviceGet(&number, -1))
    CASE("unknown attribute", SHARED, muDeviceGetAttribute(&number, MUdevice_attribute(255), 0))
    CASE("attribute of no device", SHARED, muDeviceGetAttribute(&number, MU_DEVICE_ATTRIBUTE_WARP_SIZE, 99))
    CASE("context of no device", SHARED, muDevicePrimaryCtxRetain(&other, 99))
    CASE("malformed PCI address", SHARED, muDeviceGetByPCIBusId(&number, "nonsense"))
    CASE("unknown PCI address", SHARED, muDeviceGetByPCIBusId(&number, "7777:77:07.0"))
    CASE("short buffer for a PCI address", SHARED, muDeviceGetPCIBusId(text, 4, 0))
    CASE("peer attribute of one device", SHARED, muDeviceGetP2PAttribute(&number, MU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED, 0, 0))
    CASE("peer access to oneself", SHARED, muCtxEnablePeerAccess(context, 0))
    CASE("disable peer access never enabled", SHARED, muCtxDisablePeerAccess(context))
    CASE("push a null context", SHARED, muCtxPushCurrent(nullptr))
    CASE("destroy a null context", SHARED, muCtxDestroy(nullptr))
    CASE("destroy a primary context", ALONE, muCtxDestroy(context))
    CASE("use a released context", ALONE, muDevicePrimaryCtxRelease(0), muMemAlloc(&pointer, 16))
    CASE("allocate nothing", SHARED, muMemAlloc(&pointer, 0))
    CASE("allocate too much", SHARED, muMemAlloc(&pointer, TOO_MUCH))
    CASE("free null", SHARED, muMemFree(0))
    CASE("free twice", SHARED, muMemFree(freed()))
    CASE("free an inner pointer", SHARED, muMemFree(device + 256))
    CASE("free a host pointer", SHARED, muMemFree(as_device(pageable)))
    CASE("free pinned memory as device memory", SHARED, muMemFree(as_device(pinned)))
    CASE("free device memory as pinned memory", SHARED, muMemFreeHost(as_host(device)))
    CASE("free pageable memory as pinned memory", SHARED, muMemFreeHost(pageable))
    CASE("pin nothing", SHARED, muMemHostAlloc(&anything, 0, 0))
    CASE("pin with unknown flags", SHARED, muMemHostAlloc(&anything, 16, 0x100))
    CASE("register twice", SHARED, muMemHostRegister(pageable, 4096, 0), muMemHostRegister(pageable, 4096, 0))
    CASE("register pinned memory", SHARED, muMemHostRegister(pinned, 4096, 0))
    CASE("register nothing", SHARED, muMemHostRegister(pageable, 0, 0))
    CASE("unregister what is not registered", SHARED, muMemHostUnregister(pageable))
    CASE("device pointer of pageable memory", SHARED, muMemHostGetDevicePointer(&pointer, pageable, 0))
    CASE("range of a host pointer", SHARED, muMemGetAddressRange(&pointer, &size, as_device(pageable)))
    CASE("attribute of a host pointer", SHARED, muPointerGetAttribute(&number, MU_POINTER_ATTRIBUTE_MEMORY_TYPE, as_device(pageable)))
    CASE("host pointer of device memory", SHARED, muPointerGetAttribute(&anything, MU_POINTER_ATTRIBUTE_HOST_POINTER, device))
    CASE("copy nothing between nulls", SHARED, muMemcpyHtoD(0, nullptr, 0))
    CASE("copy to null", SHARED, muMemcpyHtoD(0, pageable, 16))
    CASE("copy from null", SHARED, muMemcpyHtoD(device, nullptr, 16))
    CASE("copy past the target", SHARED, muMemcpyHtoD(device + SIZE - 8, pageable, 16))
    CASE("copy past the source", SHARED, muMemcpyDtoH(pageable, device + SIZE - 8, 16))
    CASE("copy past a small allocation", SHARED, muMemAlloc(&pointer, 100), muMemcpyHtoD(pointer, pageable, 104))
    CASE("copy past pinned memory", SHARED, muMemcpyDtoH(pinned + SIZE - 8, device, 16))
    CASE("copy to freed memory", SHARED, muMemcpyHtoD(freed(), pageable, 16))
    CASE("copy to a host pointer as device", SHARED, muMemcpyHtoD(as_device(pageable), pageable + 64, 16))
    CASE("copy from a device pointer as host", SHARED, muMemcpyHtoD(device, as_host(device + 64), 16))
    CASE("copy to a device pointer as host", SHARED, muMemcpyDtoH(as_host(device + 64), device, 16))
    CASE("device copy from a host pointer", SHARED, muMemcpyDtoD(device, as_device(pageable), 16))
    CASE("device copy to a host pointer", SHARED, muMemcpyDtoD(as_device(pageable), device, 16))
    CASE("device copy from pinned memory", SHARED, muMemcpyDtoD(device, as_device(pinned), 16))
    CASE("fill past the end", SHARED, muMemsetD8(device + SIZE - 8, 0, 16))
    CASE("fill a host pointer", SHARED, muMemsetD8(as_device(pageable), 0, 16))
    CASE("fill misaligned words", SHARED, muMemsetD32(device + 2, 0, 4))
    CASE("share a host pointer", SHARED, muIpcGetMemHandle(&ipc, as_device(pageable)))
    CASE("open one's own handle", SHARED, muIpcGetMemHandle(&ipc, device), muIpcOpenMemHandle(&pointer, ipc, 1))
    CASE("open an empty handle", SHARED, muIpcOpenMemHandle(&pointer, MUipcMemHandle{}, 1))
    CASE("close what was not opened", ALONE, muIpcCloseMemHandle(device))
    CASE("export part of a page", SHARED, muMemGetHandleForAddressRange(&number, device + 8, 100, MU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0))
    CASE("stream with unknown flags", SHARED, muStreamCreate(&second, 0x100))
    CASE("stream with a wild priority", SHARED, muStreamCreateWithPriority(&second, 0, -1000))
    CASE("destroy the null stream", SHARED, muStreamDestroy(nullptr))
    CASE("null host function", SHARED, muLaunchHostFunc(stream, nullptr, nullptr))
    CASE("call from a host function", SHARED, muLaunchHostFunc(stream, [](void *) { number = muMemAlloc(&pointer, 16); }, nullptr), muStreamSynchronize(stream), number)
    CASE("write a misaligned value", SHARED, muStreamWriteValue32(stream, device + 2, 1, 0))
    CASE("event with unknown flags", SHARED, muEventCreate(&event, 0x100))
    CASE("timed interprocess event", SHARED, muEventCreate(&event, MU_EVENT_INTERPROCESS))
    CASE("record a null event", SHARED, muEventRecord(nullptr, stream))
    CASE("query an event never recorded", SHARED, muEventCreate(&event, 0), muEventQuery(event))
    CASE("time events never recorded", SHARED, muEventCreate(&event, 0), muEventElapsedTime(&milliseconds, event, event))
    CASE("time untimed events", SHARED, muEventSynchronize(recorded(event, MU_EVENT_DISABLE_TIMING)), muEventElapsedTime(&milliseconds, event, event))
    CASE("load a null image", SHARED, muModuleLoadData(&module, nullptr))
    CASE("load text as an image", SHARED, muModuleLoadData(&module, "This is no kernel image, only some text."))
    CASE("load a missing file", SHARED, muModuleLoad(&module, "no-such-image"))
    CASE("unknown kernel name", SHARED, muModuleGetFunction(&function, module, "absent"))
    CASE("function of a null module", SHARED, muModuleGetFunction(&function, nullptr, "store"))
    CASE("set a fixed attribute", SHARED, muFuncSetAttribute(function, MU_FUNC_ATTRIBUTE_NUM_REGS, 8))
    CASE("allow too much shared memory", SHARED, muFuncSetAttribute(function, MU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 1 << 20))
    CASE("launch a null function", SHARED, muLaunchKernel(nullptr, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr))
    CASE("launch without arguments", SHARED, muLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, nullptr))
    CASE("launch an empty grid", SHARED, launch("store", 0, 1))
    CASE("launch an empty block", SHARED, launch("store", 1, 0))
    CASE("launch too tall a grid", SHARED, launch("store", dim3(1, 65536), 1))
    CASE("launch too wide a block", SHARED, launch("store", 1, 1025))
    CASE("launch too large a block", SHARED, launch("store", 1, dim3(32, 33)))
    CASE("launch too deep a block", SHARED, launch("store", 1, dim3(1, 1, 65)))
    CASE("launch past the launch bounds", SHARED, launch("bounded", 1, 65))
    CASE("launch with too much shared memory", SHARED, launch("store", 1, 1, 1 << 20))
    CASE("launch with arguments twice", SHARED, launch_packed(8, true))
    CASE("launch with too few packed bytes", ALONE, launch_packed(4))
    CASE("launch with too many packed bytes", SHARED, launch_packed(64))
    CASE("capture the legacy stream", SHARED, muStreamBeginCapture(nullptr, MU_STREAM_CAPTURE_MODE_GLOBAL))
    CASE("capture twice", SHARED, capture(), capture())
    CASE("end no capture", SHARED, muStreamEndCapture(stream, &graph))
    CASE("wait for a captured stream", SHARED, capture(), muStreamSynchronize(stream))
    CASE("wait for the context in a capture", SHARED, capture(), muCtxSynchronize())
    CASE("allocate in a capture", SHARED, capture(), muMemAlloc(&pointer, 16))
    CASE("allocate in a relaxed capture", SHARED, capture(MU_STREAM_CAPTURE_MODE_RELAXED), muMemAlloc(&pointer, 16))
    CASE("blocking copy in a capture", SHARED, capture(), muMemcpyHtoD(device, pageable, 16))
    CASE("launch in a spoilt capture", SHARED, capture(), muStreamSynchronize(stream), launch("store", 1, 1))
    CASE("end a spoilt capture", SHARED, capture(), muStreamSynchronize(stream), muStreamEndCapture(stream, &graph))
    CASE("query a captured event", SHARED, capture(), muEventQuery(recorded(event, 0)))
    CASE("capture a wait for outside work", SHARED, recorded(event, 0, second), capture(), muStreamWaitEvent(stream, event, 0))
    CASE("end a capture in another stream", SHARED, fork_capture(), muStreamEndCapture(second, &graph))
    CASE("end an unjoined capture", SHARED, fork_capture(), muMemsetD8Async(device, 0, 16, second), muStreamEndCapture(stream, &graph))
    CASE("launch a null graph", SHARED, muGraphLaunch(nullptr, stream))
    CASE("kernel writes through null", ALONE, run("store", 0))
    CASE("kernel writes a host pointer", ALONE, run("store", as_device(pageable)))
    CASE("kernel writes freed memory", ALONE, run("store", freed()))
    CASE("kernel overruns a small allocation", ALONE, muMemAlloc(&pointer, 100), run("store", pointer + 100))
    CASE("kernel writes a misaligned word", ALONE, run("store", device + 2))
    CASE("kernel fails an assertion", ALONE, run("asserts", device))
    CASE("kernel traps", ALONE, run("traps", device))
    CASE("allocate after a kernel's fault", ALONE, run("store", 0), muMemAlloc(&pointer, 16))
    CASE("runtime: no such device", SHARED, musaSetDevice(99))
    CASE("runtime: allocate nothing", SHARED, musaMalloc(&anything, 0))
    CASE("runtime: allocate too much", SHARED, musaMalloc(&anything, TOO_MUCH))
    CASE("runtime: free a host pointer", SHARED, musaFree(pageable))
    CASE("runtime: free twice", SHARED, musaFree(as_host(freed())))
    CASE("runtime: unknown copy direction", SHARED, musaMemcpy(as_host(device), pageable, 16, musaMemcpyKind(7)))
    CASE("runtime: device copy from a host pointer", SHARED, musaMemcpy(as_host(device), pageable, 16, musaMemcpyDeviceToDevice))
    CASE("runtime: device copy to a host pointer", SHARED, musaMemcpy(pageable, as_host(device), 16, musaMemcpyDeviceToDevice))
    CASE("runtime: upload called a download", SHARED, musaMemcpy(as_host(device), pageable, 16, musaMemcpyDeviceToHost))
    CASE("runtime: download called an upload", SHARED, musaMemcpy(pageable, as_host(device), 16, musaMemcpyHostToDevice))
    CASE("runtime: rows wider than the pitch", SHARED, musaMemcpy2D(as_host(device), 8, pageable, 8, 16, 2, musaMemcpyHostToDevice))
    CASE("runtime: copy to what is no symbol", SHARED, musaMemcpyToSymbol(number, pageable, 4))
    CASE("runtime: copy past a symbol", SHARED, musaMemcpyToSymbol(variable, pageable, 20))
    CASE("runtime: peer access to oneself", SHARED, musaDeviceEnablePeerAccess(0, 0))
    CASE("runtime: launch an empty grid", SHARED, bounded<<<0, 1>>>(), launch_error())
    CASE("runtime: launch too wide a block", SHARED, store<<<1, 1025>>>(nullptr), launch_error())
    CASE("runtime: launch past the launch bounds", SHARED, bounded<<<1, 65>>>(), launch_error())
    CASE("runtime: launch with too much shared memory", SHARED, bounded<<<1, 1, 1 << 20>>>(), launch_error())
    CASE("runtime: launch a host function", SHARED, musaLaunchKernel((void *)launch_error, 1, 1, nullptr, 0, nullptr))
    CASE("runtime: the last error is cleared", SHARED, musaSetDevice(99), launch_error(), launch_error())
};
constexpr int CASE_COUNT = sizeof CASES / sizeof *CASES;

void set_up() {
    static MUmodule loaded;
    if (!loaded) {
        pageable = (char *)aligned_alloc(4096, SIZE);
        if (muInit(0) || muDevicePrimaryCtxRetain(&context, 0) || muCtxSetCurrent(context) ||
            muMemAlloc(&device, SIZE) || muMemHostAlloc((void **)&pinned, SIZE, 0) ||
            muModuleLoad(&loaded, image_path))
            _exit(2);
    }
    module = loaded;
    if (muModuleGetFunction(&function, module, "store") || muStreamCreate(&stream, 0) ||
        muStreamCreate(&second, 0))
        _exit(2);
}

void clean_up() {
    MUstreamCaptureStatus status;
    if (!muStreamIsCapturing(stream, &status) && status) muStreamEndCapture(stream, &graph);
    muMemHostUnregister(pageable);
}

void run_from(int *next) {
    for (bool initialised = false; *next < CASE_COUNT; initialised = true) {
        const Case &chosen = CASES[*next];
        if (chosen.setting == UNINITIALISED && initialised) return;
        alarm(20);
        if (chosen.setting != UNINITIALISED) set_up();
        printf("%s: %d\n", chosen.name, chosen.run());
        fflush(stdout);
        ++*next;
        if (chosen.setting != SHARED) return;
        clean_up();
        if (muCtxSynchronize()) return;
        musaGetLastError();
    }
}

int main(int, char **argv) {
    image_path = argv[1];
    int *next = (int *)mmap(nullptr, sizeof *next, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    while (*next < CASE_COUNT) {
        if (!fork()) run_from(next), _exit(0);
        int status;
        wait(&status);
        if (WIFEXITED(status) && WEXITSTATUS(status)) return puts("cannot set up"), 1;
        if (WIFSIGNALED(status)) printf("%s: crash\n", CASES[(*next)++].name), fflush(stdout);
    }
}
