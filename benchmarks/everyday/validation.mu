// Everyday kernels whose errors guided corrections to the model, so they are not held out.
#include <mma.h>

#include "harness.h"

__global__ void triad(const double *x, const double *y, double *z, size_t n) {
    for (size_t i = THREAD; i < n; i += gridDim.x * blockDim.x) z[i] = x[i] + 3 * y[i];
}

__global__ void vector_relu(const float4 *from, float4 *to) {
    float4 v = from[THREAD];
    to[THREAD] = make_float4(fmaxf(v.x, 0), fmaxf(v.y, 0), fmaxf(v.z, 0), fmaxf(v.w, 0));
}

__global__ void chunked_scale(const float *from, float *to, int each) {
    for (int i = THREAD * each; i < (THREAD + 1) * each; ++i) to[i] = 2 * from[i];
}

__global__ void grey(const unsigned char *rgb, unsigned char *to) {
    const unsigned char *pixel = rgb + 3 * THREAD;
    to[THREAD] = 0.299f * pixel[0] + 0.587f * pixel[1] + 0.114f * pixel[2];
}

__global__ void column_major_add(const float *x, const float *y, float *z, int n) {
    int i = COLUMN * n + ROW;
    z[i] = x[i] + y[i];
}

__global__ void to_channels_last(const float *from, float *to, int channels, int pixels) {
    int channel = THREAD % channels, pixel = THREAD / channels % pixels, image = THREAD / channels / pixels;
    to[THREAD] = from[(image * channels + channel) * pixels + pixel];
}

__global__ void scatter(const float *from, const int *index, float *to) { to[index[THREAD]] = from[THREAD]; }

__global__ void embedding(const float *table, const int *tokens, float *to, int width) {
    for (int i = threadIdx.x; i < width; i += blockDim.x)
        to[blockIdx.x * width + i] = table[tokens[blockIdx.x] * width + i];
}

__global__ void binary_search(const int *sorted, int n, int *to) {
    int key = hash(THREAD) % (3 * n), low = 0, high = n;
    while (low < high) {
        int middle = (low + high) / 2;
        if (sorted[middle] < key) low = middle + 1;
        else high = middle;
    }
    to[THREAD] = low;
}

__global__ void shared_histogram(const float *from, int *bins, int n) {
    __shared__ int own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = THREAD; i < n; i += gridDim.x * blockDim.x) atomicAdd(&own[int(from[i] * 256)], 1);
    __syncthreads();
    atomicAdd(bins + threadIdx.x, own[threadIdx.x]);
}

__global__ void atomic_sum(const float *from, float *total) { atomicAdd(total, from[THREAD]); }

__global__ void interleaved_sum(const float *from, float *to) {
    extern __shared__ float sums[];
    sums[threadIdx.x] = from[THREAD];
    __syncthreads();
    for (unsigned step = 1; step < blockDim.x; step *= 2) {
        if (threadIdx.x % (2 * step) == 0) sums[threadIdx.x] += sums[threadIdx.x + step];
        __syncthreads();
    }
    if (threadIdx.x == 0) to[blockIdx.x] = sums[0];
}

__global__ void block_scan(const float *from, float *to) {
    __shared__ float cells[512];
    cells[threadIdx.x] = from[THREAD];
    __syncthreads();
    for (int step = 1; step < 512; step *= 2) {
        float before = threadIdx.x >= step ? cells[threadIdx.x - step] : 0;
        __syncthreads();
        cells[threadIdx.x] += before;
        __syncthreads();
    }
    to[THREAD] = cells[threadIdx.x];
}

__global__ void bitonic_sort(const float *from, float *to) {
    __shared__ float keys[1024];
    unsigned own = threadIdx.x;
    keys[own] = from[THREAD];
    __syncthreads();
    for (unsigned size = 2; size <= 1024; size *= 2)
        for (unsigned step = size / 2; step; step /= 2) {
            unsigned other = own ^ step;
            if (other > own && (keys[own] > keys[other]) == !(own & size)) {
                float key = keys[own];
                keys[own] = keys[other], keys[other] = key;
            }
            __syncthreads();
        }
    to[THREAD] = keys[own];
}

__device__ float warp_sum(float value) {
    for (int step = 16; step; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}

__global__ void warp_gemv(const float *matrix, const float *x, float *y, int n) {
    int row = THREAD / 32;
    float sum = 0;
    for (int k = threadIdx.x % 32; k < n; k += 32) sum += matrix[row * n + k] * x[k];
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) y[row] = sum;
}

__global__ void layer_norm(const float *from, const float *gain, float *to, int n) {
    int first = THREAD / 32 * n, lane = threadIdx.x % 32;
    float sum = 0, squares = 0;
    for (int i = lane; i < n; i += 32) sum += from[first + i], squares += from[first + i] * from[first + i];
    float mean = warp_sum(sum) / n, scale = rsqrtf(warp_sum(squares) / n - mean * mean + 1e-5f);
    for (int i = lane; i < n; i += 32) to[first + i] = (from[first + i] - mean) * scale * gain[i];
}

__global__ void column_sums(const float *matrix, float *sums, int rows, int columns) {
    float sum = 0;
    for (int row = 0; row < rows; ++row) sum += matrix[row * columns + THREAD];
    sums[THREAD] = sum;
}

__global__ void heat(const float *from, float *to, int n) {
    int x = COLUMN, y = ROW, z = blockIdx.z, i = (z * n + y) * n + x;
    if (!x || !y || !z || x == n - 1 || y == n - 1 || z == n - 1) return;
    to[i] = 0.4f * from[i] + 0.1f * (from[i - 1] + from[i + 1] + from[i - n] + from[i + n] +
                                     from[i - n * n] + from[i + n * n]);
}

__global__ void fir(const float *from, const float *taps, float *to, int count) {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += from[THREAD + i] * taps[i];
    to[THREAD] = sum;
}

__global__ void tiled_dgemm(const double *x, const double *y, double *z, int n) {
    __shared__ double left[32][32], right[32][32];
    double sum = 0;
    for (int first = 0; first < n; first += 32) {
        left[threadIdx.y][threadIdx.x] = x[ROW * n + first + threadIdx.x];
        right[threadIdx.y][threadIdx.x] = y[(first + threadIdx.y) * n + COLUMN];
        __syncthreads();
        for (int k = 0; k < 32; ++k) sum += left[threadIdx.y][k] * right[k][threadIdx.x];
        __syncthreads();
    }
    z[ROW * n + COLUMN] = sum;
}

__global__ void coarse_gemm(const float *x, const float *y, float *z, int n) {
    __shared__ float left[64][16], right[16][64];
    float sums[4][4] = {};
    int own = threadIdx.y * 16 + threadIdx.x, row = blockIdx.y * 64, column = blockIdx.x * 64;
    for (int first = 0; first < n; first += 16) {
        for (int i = own; i < 1024; i += 256) {
            left[i / 16][i % 16] = x[(row + i / 16) * n + first + i % 16];
            right[i / 64][i % 64] = y[(first + i / 64) * n + column + i % 64];
        }
        __syncthreads();
        for (int k = 0; k < 16; ++k)
            for (int i = 0; i < 4; ++i)
                for (int j = 0; j < 4; ++j)
                    sums[i][j] += left[threadIdx.y * 4 + i][k] * right[k][threadIdx.x * 4 + j];
        __syncthreads();
    }
    for (int i = 0; i < 4; ++i)
        for (int j = 0; j < 4; ++j) z[(row + threadIdx.y * 4 + i) * n + column + threadIdx.x * 4 + j] = sums[i][j];
}

__global__ void staged_wmma(const half *x, const half *y, float *z, int n) {
    using namespace mtmusa::wmma;
    __shared__ __align__(32) half left[64][40], right[32][72];
    int warp = threadIdx.x / 32, row = warp / 2 * 32, column = warp % 2 * 32;
    fragment<accumulator, 16, 16, 16, float> sums[2][2];
    for (int i = 0; i < 4; ++i) fill_fragment(sums[i / 2][i % 2], 0);
    for (int first = 0; first < n; first += 32) {
        for (int i = threadIdx.x; i < 256; i += 128) {
            *(int4 *)&left[i / 4][i % 4 * 8] = *(int4 *)&x[(blockIdx.y * 64 + i / 4) * n + first + i % 4 * 8];
            *(int4 *)&right[i / 8][i % 8 * 8] = *(int4 *)&y[(first + i / 8) * n + blockIdx.x * 64 + i % 8 * 8];
        }
        __syncthreads();
        for (int k = 0; k < 32; k += 16) {
            fragment<matrix_a, 16, 16, 16, half, row_major> from_left[2];
            fragment<matrix_b, 16, 16, 16, half, row_major> from_right[2];
            for (int i = 0; i < 2; ++i) {
                load_matrix_sync(from_left[i], &left[row + 16 * i][k], 40);
                load_matrix_sync(from_right[i], &right[k][column + 16 * i], 72);
            }
            for (int i = 0; i < 4; ++i)
                mma_sync(sums[i / 2][i % 2], from_left[i / 2], from_right[i % 2], sums[i / 2][i % 2]);
        }
        __syncthreads();
    }
    z += (blockIdx.y * 64 + row) * n + blockIdx.x * 64 + column;
    for (int i = 0; i < 4; ++i)
        store_matrix_sync(z + i / 2 * 16 * n + i % 2 * 16, sums[i / 2][i % 2], n, mem_row_major);
}

__global__ void black_scholes(const float *spots, const float *times, float *calls) {
    float spot = 5 + 25 * spots[THREAD], years = 0.25f + 9 * times[THREAD], spread = 0.3f * sqrtf(years);
    float upper = (logf(spot / 20) + 0.065f * years) / spread, lower = upper - spread;
    calls[THREAD] = spot * 0.5f * (1 + erff(upper * 0.70711f)) -
                    20 * expf(-0.02f * years) * 0.5f * (1 + erff(lower * 0.70711f));
}

__global__ void fourier_series(const float *from, float *to, int terms) {
    float x = from[THREAD], sum = 0;
    for (int k = 1; k <= terms; ++k) sum += sinf(k * x) / k;
    to[THREAD] = sum;
}

__global__ void monte_carlo(int *hits, int draws) {
    unsigned state = hash(THREAD) | 1;
    auto draw = [&] {
        state ^= state << 13, state ^= state >> 17, state ^= state << 5;
        return state * 0x1p-32f;
    };
    int count = 0;
    for (int i = 0; i < draws; ++i) {
        float x = draw(), y = draw();
        count += x * x + y * y < 1;
    }
    hits[THREAD] = count;
}

__global__ void collatz(int *to) {
    int steps = 0;
    for (unsigned long long value = THREAD + 1; value != 1; ++steps) value = value % 2 ? 3 * value + 1 : value / 2;
    to[THREAD] = steps;
}

__global__ void nearest_centre(const float *points, const float *centres, int *to, int count, int width) {
    float least = INFINITY;
    int best = 0;
    for (int centre = 0; centre < count; ++centre) {
        float distance = 0;
        for (int i = 0; i < width; ++i) {
            float difference = points[THREAD * width + i] - centres[centre * width + i];
            distance += difference * difference;
        }
        if (distance < least) least = distance, best = centre;
    }
    to[THREAD] = best;
}

int main(int, char **arguments) {
    start(arguments);
    const dim3 square(16, 16), wide(32, 8);
    TIME("triad", triad<<<528, 256>>>((double *)a, (double *)b, (double *)c, N / 2));
    TIME("vector_relu", vector_relu<<<N / 1024, 256>>>((float4 *)a, (float4 *)c));
    TIME("chunked_scale", chunked_scale<<<N / 64 / 256, 256>>>(a, c, 64));
    TIME("grey", grey<<<N / 256, 256>>>((unsigned char *)a, (unsigned char *)c));
    TIME("column_major_add", column_major_add<<<dim3(256, 256), square>>>(a, b, c, 4096));
    TIME("to_channels_last", to_channels_last<<<N / 512, 256>>>(a, c, 64, 16384));
    if (is_chosen("scatter")) {
        int *index = upload(N / 4, [](int i) { return hash(i) % (N / 4); });
        TIME("scatter", scatter<<<N / 1024, 256>>>(a, index, c));
    }
    int *tokens = upload(32768, [](int i) { return hash(i) % 65536; });
    TIME("embedding", embedding<<<32768, 256>>>(a, tokens, c, 1024));
    int *sorted = upload(1 << 22, [](int i) { return 3 * i; });
    TIME("binary_search", binary_search<<<16384, 256>>>(sorted, 1 << 22, (int *)c));
    TIME("shared_histogram", shared_histogram<<<1024, 256>>>(a, (int *)c, N));
    TIME("atomic_sum", atomic_sum<<<4096, 256>>>(a, c));
    TIME("interleaved_sum", interleaved_sum<<<N / 1024, 256, 1024>>>(a, c));
    TIME("block_scan", block_scan<<<N / 1024, 512>>>(a, c));
    TIME("bitonic_sort", bitonic_sort<<<8192, 1024>>>(a, c));
    TIME("warp_gemv", warp_gemv<<<1024, 256>>>(a, b, c, 8192));
    TIME("layer_norm", layer_norm<<<8192, 256>>>(a, b, c, 1024));
    TIME("column_sums", column_sums<<<32, 256>>>(a, c, 8192, 8192));
    TIME("heat", heat<<<dim3(12, 48, 384), wide>>>(a, c, 384));
    TIME("fir", fir<<<N / 1024, 256>>>(a, b, c, 64));
    TIME("tiled_dgemm", tiled_dgemm<<<dim3(64, 64), dim3(32, 32)>>>((double *)a, (double *)b, (double *)c, 2048));
    TIME("coarse_gemm", coarse_gemm<<<dim3(32, 32), square>>>(a, b, c, 2048));
    TIME("staged_wmma", staged_wmma<<<dim3(64, 64), 128>>>((half *)a, (half *)b, c, 4096));
    TIME("black_scholes", black_scholes<<<N / 512, 256>>>(a, b, c));
    TIME("fourier_series", fourier_series<<<N / 2048, 256>>>(a, c, 32));
    TIME("monte_carlo", monte_carlo<<<4096, 256>>>((int *)c, 1000));
    TIME("collatz", collatz<<<16384, 256>>>((int *)c));
    TIME("nearest_centre", nearest_centre<<<4096, 256>>>(a, b, (int *)c, 32, 16));
}
