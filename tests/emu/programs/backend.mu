// A small inference backend on the runtime API: it picks a device, moves tensors and runs a ReLU.
// Each macro puts in one fault that review found in a real backend. Like that one, it ignores the
// codes that copies return.
#include <musa_runtime.h>
#include <stdio.h>

#include <vector>

struct Tensor {
    std::vector<float> host;
    float *device = nullptr;
    size_t count;

    size_t bytes() const { return count * sizeof(float); }
    float *data() { return device ? device : host.data(); }
};

__global__ void relu(const float *in, float *out, size_t count) {
    size_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) out[index] = fmaxf(in[index], 0);
}

int device_with_most_memory() {
    int count, best = 0;
    size_t most = 0, available, total;
    musaGetDeviceCount(&count);
    for (int device = 0; device < count; ++device) {
#ifndef ASKS_ONE_DEVICE
        musaSetDevice(device);
#endif
        musaMemGetInfo(&available, &total);
        if (available > most) most = available, best = device;
    }
    return best;
}

void copy(Tensor &target, Tensor &source) {
#ifdef COPIES_ONE_WAY
    musaMemcpyKind kind = musaMemcpyDeviceToDevice;
#else
    musaMemcpyKind kind = !source.device  ? musaMemcpyHostToDevice
                          : target.device ? musaMemcpyDeviceToDevice
                                          : musaMemcpyDeviceToHost;
#endif
    musaMemcpy(target.data(), source.data(), source.bytes(), kind);
}

Tensor on_device(size_t count) {
    Tensor tensor{std::vector<float>(count), nullptr, count};
    musaMalloc(&tensor.device, tensor.bytes());
    return tensor;
}

void execute(Tensor &in, Tensor &out) {
    unsigned blocks = (in.count + 255) / 256;
#ifdef PASSES_HOST_POINTERS
    relu<<<blocks, 256>>>(in.host.data(), out.host.data(), in.count);
#else
    relu<<<blocks, 256>>>(in.device, out.device, in.count);
#endif
}

int main() {
    // Other work fills most of every device but one.
    constexpr int EMPTIEST = 5;
    for (int device = 7; device >= 0; --device) {
        void *ballast;
        musaSetDevice(device);
        musaMalloc(&ballast, size_t(device == EMPTIEST ? 1 : 70) << 30);
    }
    int chosen = device_with_most_memory();
    if (chosen != EMPTIEST) return printf("chose device %d, not %d\n", chosen, EMPTIEST), 1;
    musaSetDevice(chosen);

    Tensor input{{-1, 2, -3, 4}, nullptr, 4}, output{{9, 9, 9, 9}, nullptr, 4};
    Tensor in = on_device(4), out = on_device(4);
    copy(in, input);
    execute(in, out);
    copy(output, out);
    if (output.host != std::vector<float>{0, 2, 0, 4}) return puts("the output is wrong"), 1;
    puts("passed");
}
