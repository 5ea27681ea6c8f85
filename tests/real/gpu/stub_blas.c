/* A float32 BLAS on host memory, with one vendor's names and enum values. Build it with
   -DNAME(x)=mublas##x -DPLAIN=111 -DALGORITHM=0, or cuBLAS's. */
int NAME(Create)(void** handle) { *handle = handle; return 0; }
int NAME(Destroy)(void* handle) { return 0; }
int NAME(SetStream)(void* handle, void* stream) { return 0; }

int NAME(GemmStridedBatchedEx)(void* handle, int a_op, int b_op, int m, int n, int k, float* alpha,
                               float* a, int a_type, int lda, long long a_step,
                               float* b, int b_type, int ldb, long long b_step, float* beta,
                               float* c, int c_type, int ldc, long long c_step,
                               int batches, int compute, int algorithm) {
    unsigned a_turned = a_op - PLAIN, b_turned = b_op - PLAIN;
    if (a_turned > 1 || b_turned > 1 || compute != 68 || algorithm != ALGORITHM) return 7;
    if (a_type || b_type || c_type || *beta) return 15;
    if (lda < (a_turned ? k : m) || ldb < (b_turned ? n : k) || ldc < m) return 7;
    for (; batches--; a += a_step, b += b_step, c += c_step) {
        for (int i = 0; i < m * n; ++i) {
            int row = i % m, column = i / m;
            float sum = 0;
            for (int j = 0; j < k; ++j) {
                sum += a[a_turned ? j + row * lda : row + j * lda] *
                       b[b_turned ? column + j * ldb : j + column * ldb];
            }
            c[row + column * ldc] = *alpha * sum;
        }
    }
    return 0;
}

int NAME(GemmEx)(void* handle, int a_op, int b_op, int m, int n, int k, float* alpha, float* a,
                 int a_type, int lda, float* b, int b_type, int ldb, float* beta, float* c,
                 int c_type, int ldc, int compute, int algorithm) {
    return NAME(GemmStridedBatchedEx)(handle, a_op, b_op, m, n, k, alpha, a, a_type, lda, 0, b,
                                      b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute, algorithm);
}
