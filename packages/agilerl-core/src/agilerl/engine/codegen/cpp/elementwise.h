// The functions that generated loops call.

#define INF __builtin_inff()
#define NAN __builtin_nanf("")

template <class T> INLINE T larger(T a, T b) { T m = a > b ? a : b; return a != a ? a : m; }
template <class T> INLINE T smaller(T a, T b) { T m = a < b ? a : b; return a != a ? a : m; }

// The C library's exp, log, tanh and erf do not vectorise. These do, and are good to about 2e-7.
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

INLINE float exponential_minus_one(float x) {
    const float series = x * (1 + x * (0.5f + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120)))));
    const float elsewhere = exponential(x) - 1;
    return x * x < 0.01f ? series : elsewhere;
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

INLINE float logarithm(float x) {
    const int tiny = x < 1.17549435e-38f;
    const int bits = __builtin_bit_cast(int, tiny ? x * 8388608.f : x);
    // x is 2^twos times a number between the roots of a half and of two.
    const int twos = (int)((unsigned)bits - 0x3f3504f3u) >> 23;
    const float m = __builtin_bit_cast(float, (unsigned)bits - ((unsigned)twos << 23));
    const float r = (m - 1) / (m + 1), s = r * r;
    const float series = 2 * r * (1 + s * (1.f / 3 + s * (1.f / 5 + s * (1.f / 7 + s * (1.f / 9)))));
    const float result = series + (twos - (tiny ? 23 : 0)) * 0.693147181f;
    return x > 0 ? (x < INF ? result : x) : x == 0 ? -INF : NAN;
}

INLINE float logarithm_of_one_plus(float x) {  // the last term undoes the rounding of the sum
    const float sum = 1 + x, result = logarithm(sum), lost = (x - (sum - 1)) / sum;
    return (sum > 0) & (sum < INF) ? result + lost : result;
}

// The sum of 16 partial sums, in a fixed order.
template <class T> INLINE T sum_of(const T* partial) {
    typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(1), may_alias));
    const Four* parts = (const Four*)partial;
    const Four sums = (parts[0] + parts[2]) + (parts[1] + parts[3]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// The C library's own, for either precision.
#define BOTH(name, builtin) \
    INLINE float name(float x) { return __builtin_##builtin##f(x); } \
    INLINE double name(double x) { return __builtin_##builtin(x); }
BOTH(root, sqrt) BOTH(sine, sin) BOTH(cosine, cos) BOTH(round_down, floor) BOTH(round_to_even, rint)
template <class Whole> INLINE Whole round_down(Whole x) { return x; }
template <class Whole> INLINE Whole round_to_even(Whole x) { return x; }
INLINE float power(float x, float y) { return __builtin_powf(x, y); }
template <class T> INLINE T power(T x, T y) { return __builtin_pow(x, y); }

// With the divisor's sign. A whole number modulo 0 is 0 here, where torch raises an error.
template <class T> INLINE T with_sign_of(T divisor, T rest) {
    return (rest != 0) & ((rest < 0) != (divisor < 0)) ? rest + divisor : rest;
}
INLINE float modulo(float x, float y) { return with_sign_of(y, __builtin_fmodf(x, y)); }
INLINE double modulo(double x, double y) { return with_sign_of(y, __builtin_fmod(x, y)); }
template <class T> INLINE T modulo(T x, T y) { return y == 0 || y == -1 ? 0 : with_sign_of<T>(y, x % y); }
