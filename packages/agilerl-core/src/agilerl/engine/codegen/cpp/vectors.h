// The processor's widest vectors: partial loads and stores, and transposing a square of them.

#ifdef __AVX512F__
constexpr int V = 16;
#define LANES(f, s) f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s), \
    f(8, s), f(9, s), f(10, s), f(11, s), f(12, s), f(13, s), f(14, s), f(15, s)
#else
constexpr int V = 8;
#define LANES(f, s) f(0, s), f(1, s), f(2, s), f(3, s), f(4, s), f(5, s), f(6, s), f(7, s)
#endif
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * V)));
typedef int Ints __attribute__((vector_size(4 * V)));
typedef float Unaligned __attribute__((vector_size(4 * V), aligned(4), may_alias));
typedef flag Bytes __attribute__((vector_size(V)));

#define INDEX(i, s) i
#ifdef __clang__
#define SHUFFLE(a, b, f, s) __builtin_shufflevector(a, b, LANES(f, s))
#else
#define SHUFFLE(a, b, f, s) __builtin_shuffle(a, b, Ints{LANES(f, s)})
#endif

// The first `count` entries, and zeros after them.
INLINE Floats load(const float* from, int count) {
#ifdef __AVX512F__
    return __builtin_ia32_loadups512_mask(from, Floats{}, (1 << count) - 1);
#else
    if (count == V) return *(const Unaligned*)from;
#ifdef __AVX__
    return __builtin_ia32_maskloadps256((const Floats*)from, Ints{LANES(INDEX, 0)} < count);
#else
    Floats x = {};
    __builtin_memcpy(&x, from, 4 * count);
    return x;
#endif
#endif
}

INLINE void store(float* to, Floats x, int count) {
#ifdef __AVX512F__
    __builtin_ia32_storeups512_mask(to, x, (1 << count) - 1);
#else
    if (count == V) *(Unaligned*)to = x;
#ifdef __AVX__
    else __builtin_ia32_maskstoreps256((Floats*)to, Ints{LANES(INDEX, 0)} < count, x);
#else
    else __builtin_memcpy(to, &x, 4 * count);
#endif
#endif
}

// Bytes travel as the bits of floats.
INLINE Floats load(const flag* from, int count) {
    Bytes x = {};
    if (count == V) __builtin_memcpy(&x, from, V);
    else __builtin_memcpy(&x, from, count);
#if defined(__AVX512F__) && !defined(__clang__)  // GCC 12 would convert them one at a time
    typedef char Chars __attribute__((vector_size(V)));
    return (Floats)__builtin_ia32_pmovzxbd512_mask((Chars)x, Ints{}, -1);
#else
    return (Floats)__builtin_convertvector(x, Ints);
#endif
}

INLINE void store(flag* to, Floats x, int count) {
    const Bytes bytes = __builtin_convertvector((Ints)x, Bytes);
    if (count == V) __builtin_memcpy(to, &bytes, V);
    else __builtin_memcpy(to, &bytes, count);
}

// Swaps the blocks of side S that lie off the diagonal, then the smaller ones within all blocks.
#define UPPER(i, s) (i & s ? V + i - s : i)
#define LOWER(i, s) (i & s ? V + i : i + s)
template <int S = V / 2> INLINE void transpose_square(Floats* rows) {
    UNROLL for (int i = 0; i < V; i++)
        if (!(i & S)) {
            const Floats a = rows[i], b = rows[i + S];
            rows[i] = SHUFFLE(a, b, UPPER, S), rows[i + S] = SHUFFLE(a, b, LOWER, S);
        }
    if constexpr (S > 1) transpose_square<S / 2>(rows);
}
