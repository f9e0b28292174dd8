// What every generated update is built on. It includes nothing, which keeps compiling quick.

typedef long long i64;
typedef unsigned char flag;
#define INLINE static inline __attribute__((always_inline))
#define INF __builtin_inff()
#define NAN __builtin_nanf("")

#ifdef __AVX512F__
constexpr int WIDEST = 16;
#else
constexpr int WIDEST = 8;
#endif

// R rows by C vectors of V floats of the product, summed in registers.
template <int R, int C, int V, int K, int AM, int AK, int BK, int CM>
INLINE void tile(const float* a, const float* b, float* c) {
    typedef float Vector __attribute__((vector_size(4 * V), aligned(4), may_alias));
    Vector sums[R][C] = {};
    for (i64 k = 0; k < K; k++) {
#pragma GCC unroll 8
        for (int r = 0; r < R; r++)
#pragma GCC unroll 2
            for (int j = 0; j < C; j++)
                sums[r][j] += a[r * AM + k * AK] * *(const Vector*)(b + k * BK + j * V);
    }
#pragma GCC unroll 8
    for (int r = 0; r < R; r++)
#pragma GCC unroll 2
        for (int j = 0; j < C; j++) *(Vector*)(c + r * CM + j * V) = sums[r][j];
}

// All M rows of C vectors of the product.
template <int M, int C, int V, int K, int AM, int AK, int BK, int CM>
INLINE void strip(const float* a, const float* b, float* c) {
    constexpr int R = C == 1 ? 8 : M >= 48 ? 6 : 4;
    for (i64 m = 0; m + R <= M; m += R) tile<R, C, V, K, AM, AK, BK, CM>(a + m * AM, b, c + m * CM);
    if constexpr (constexpr i64 m = M / R * R; m < M)
        tile<M % R, C, V, K, AM, AK, BK, CM>(a + m * AM, b, c + m * CM);
}

// c[M, N] = a[M, K] b[K, N]. AM, AK, BK and CM are strides; b and c are contiguous along N.
template <int M, int N, int K, int AM, int AK, int BK, int CM, int V = WIDEST>
static __attribute__((noinline)) void matmul(const float* a, const float* b, float* c) {
    constexpr int C = N >= 2 * V ? 2 : 1, W = C * V, columns = N / W * W;
    if constexpr (columns > 0)
        for (i64 n = 0; n < columns; n += W)
            // Rows of a wide b fall on the same few lines of the cache, so they are gathered first.
            if constexpr (M >= 32 && i64(K) * BK > 4096 && K <= 1024) {
                alignas(64) float gathered[K * W];
                for (i64 k = 0; k < K; k++) __builtin_memcpy(gathered + k * W, b + k * BK + n, 4 * W);
                strip<M, C, V, K, AM, AK, W, CM>(a, gathered, c + n);
            } else {
                strip<M, C, V, K, AM, AK, BK, CM>(a, b + n, c + n);
            }
    if constexpr (columns < N)
        matmul<M, N - columns, K, AM, AK, BK, CM, (C == 2 ? V : V / 2)>(a, b + columns, c + columns);
}

// b[N, M] = a[M, N], in blocks of 4 by 4. AM and BN are the strides of their rows.
template <int M, int N, int AM, int BN>
static __attribute__((noinline)) void transpose(const float* a, float* b) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    for (i64 m = 0; m < M; m += 4)
        for (i64 n = 0; n < N; n += 4) {
            Four rows[4], pairs[4];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) rows[i] = *(const Four*)(a + (m + i) * AM + n);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                const Four x = rows[i & 2], y = rows[(i & 2) + 1];
                pairs[i] = i & 1 ? Four{x[2], y[2], x[3], y[3]} : Four{x[0], y[0], x[1], y[1]};
            }
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) {
                const Four x = pairs[i / 2], y = pairs[i / 2 + 2];
                *(Four*)(b + (n + i) * BN + m) =
                    i & 1 ? Four{x[2], x[3], y[2], y[3]} : Four{x[0], x[1], y[0], y[1]};
            }
        }
}

template <class T> INLINE T larger(T a, T b) { T m = a > b ? a : b; return a != a ? a : m; }
template <class T> INLINE T smaller(T a, T b) { T m = a < b ? a : b; return a != a ? a : m; }

// The C library's exp, tanh and erf do not vectorise. These do, and are good to about 2e-7.
INLINE float exponential(float x) {
    const float bounded = x > -87.3f ? (x < 88.3f ? x : 88.3f) : -87.3f;
    const int twos = int(bounded * 1.44269504f + 127.5f) - 127;
    const float r = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1.f / 5040;
    series = (((series * r + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
    series = ((series * r + 0.5f) * r + 1) * r + 1;
    const float result = series * __builtin_bit_cast(float, (twos + 127) << 23);
    return x < -87.3f ? 0.f : x <= 88.3f ? result : x * INF;
}

INLINE float hyperbolic_tangent(float x) {
    const float s = x * x, near_zero = x * (1 + s * (-1.f / 3 + s * (2.f / 15 - s * (17.f / 315))));
    const float elsewhere = 1 - 2 / (exponential(2 * x) + 1);
    return s < 0.03f ? near_zero : elsewhere;
}

INLINE float error_function(float x) {  // Abramowitz and Stegun, 7.1.26
    const float t = 1 / (1 + 0.3275911f * __builtin_fabsf(x));
    const float p = ((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f;
    return __builtin_copysignf(1 - (p * t + 0.254829592f) * t * exponential(-x * x), x);
}

static void update(char* const* inputs, char* scratch);

// Takes rows from a shared counter until none is left, so any number of threads can join in without
// changing the result. `table` has each input's address, then its strides in bytes by row, by turn
// and by the row's owner.
extern "C" void run(
    const i64 (*table)[4], const i64* turns, const i64* owners, i64 rows, i64* next, char* scratch) {
#ifdef __SSE__
    // The moments of dead units decay into denormal numbers, which are slow. Treat those as zero.
    const unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | 0x8040);
#endif
    char* inputs[INPUTS];
    for (i64 row; (row = __atomic_fetch_add(next, 1, __ATOMIC_RELAXED)) < rows;)
        for (i64 turn = 0; turn < turns[row]; turn++) {
            for (int i = 0; i < INPUTS; i++)
                inputs[i] = (char*)(table[i][0] + row * table[i][1] + turn * table[i][2] +
                                    owners[row] * table[i][3]);
            update(inputs, scratch);
        }
#ifdef __SSE__
    __builtin_ia32_ldmxcsr(mode);
#endif
}
