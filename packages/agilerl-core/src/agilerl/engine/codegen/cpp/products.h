// c[M, N] = a[M, K] b[K, N]. Tables say where the rows and columns of b and c lie, so the same
// code multiplies transposes, and an image's overlapping patches without copying them all out.

struct Place { int offset, run; };  // `run` counts the consecutive offsets from here on
struct Product {
    i64 m, n, k, a_row, a_column;
    const Place *b_rows, *b_columns, *c_rows, *c_columns;
    i64 adds;  // to what c holds, whose entries may then overlap
    i64 unit_rows;  // or 0, if the units of work are columns
};

// A tile of c is summed in registers: up to 8 rows of up to VECTORS vectors.
constexpr int VECTORS = V == 16 ? 4 : 2, PANEL = VECTORS * V;
// The block of the product that is worked on at a time.
constexpr int ROWS = 512, COLUMNS = 256, DEPTH = 256;

struct Tile {
    const float *a, *b;
    i64 a_row, a_column, depth;
    float* c;
    const Place *rows, *columns;
    int last_width;
    bool adds;
};

#if defined(BFLOAT16) && defined(__AVX512BF16__)
// The operands are rounded, and each float's place then holds two neighbours along K.

INLINE void multiply_add(Floats& sum, float a, Floats b) {
    const Floats each = (Floats)(Ints{} + __builtin_bit_cast(int, a));
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(each), "v"(b));
}

INLINE Floats one_after_other(Floats first, Floats second) {
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
    return first;
}

#define ALTERNATE(i, s) i + ((i + V) << 16)
INLINE Floats by_turns(Floats first, Floats second) {
    Floats both = one_after_other(first, second);
    asm("vpermw %0, %1, %0" : "+v"(both) : "v"(Ints{LANES(ALTERNATE, 0)}));
    return both;
}

// One of a's strides is 1. The spare vector in each row keeps the rows apart in the cache.
struct Rounded { Floats values[(ROWS + V) * (DEPTH / 2 + V) / V]; };
static void round_a(Tile& t, i64 rows, Rounded& rounded) {
    const float* a = t.a;
    const i64 pitch = (t.a_column == 1 ? DEPTH / 2 : (rows + V - 1) / V * V) / V + 1;
    if (t.a_column == 1)
        for (i64 m = 0; m < rows; m++, a += t.a_row)
            for (i64 k = 0; k < t.depth; k += 2 * V) {
                const int count = least(2 * V, t.depth - k), first = least(V, count);
                rounded.values[m * pitch + k / (2 * V)] =
                    one_after_other(load(a + k, first), load(a + k + V, count - first));
            }
    else
        for (i64 k = 0; k < t.depth; k += 2, a += 2 * t.a_column)
            for (i64 m = 0; m < rows; m += V) {
                const int count = least(V, rows - m), next = k + 1 < t.depth ? count : 0;
                rounded.values[k / 2 * pitch + m / V] =
                    by_turns(load(a + m, count), load(a + t.a_column + m, next));
            }
    t.a = (float*)rounded.values, t.depth = (t.depth + 1) / 2;
    if (t.a_column == 1) t.a_row = pitch * V;
    else t.a_column = pitch * V;
}

INLINE void round_b(Floats* b, i64 depth, int vectors) {
    for (i64 k = 0; k < depth; k += 2)
        for (int j = 0; j < vectors; j++)
            b[k / 2 * vectors + j] =
                by_turns(b[k * vectors + j], k + 1 < depth ? b[(k + 1) * vectors + j] : Floats{});
}
#else
INLINE void multiply_add(Floats& sum, float a, Floats b) {
#ifdef __FMA__
    const Floats each = (Floats)(Ints{} + __builtin_bit_cast(int, a));
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(each), "v"(b));
#elif defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
    UNROLL for (int i = 0; i < V; i++) sum[i] = __builtin_fmaf(a, b[i], sum[i]);
#else
    sum += a * b;
#endif
}
struct Rounded {};
INLINE void round_a(Tile&, i64, Rounded&) {}
INLINE void round_b(Floats*, i64, int) {}
#endif

template <int R, int C> static __attribute__((noinline)) void tile(const Tile& t) {
    Floats sums[R][C] = {};
    const float* a = t.a;
    const Floats* b = (const Floats*)t.b;
    const i64 a_row = t.a_row, a_column = t.a_column;
    for (const Floats* end = b + t.depth * C; b < end; a += a_column, b += C)
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int j = 0; j < C; j++) multiply_add(sums[r][j], a[r * a_row], b[j]);
    UNROLL for (int r = 0; r < R; r++) {
        float* row = t.c + t.rows[r].offset;
        UNROLL for (int j = 0; j < C; j++) {
            float* to = row + t.columns[j * V].offset;
            const int width = j < C - 1 ? V : t.last_width;
            store(to, t.adds ? sums[r][j] + load(to, width) : sums[r][j], width);
        }
    }
}

// Takes as many of these rows as fit one tile, and returns their number.
template <int C> INLINE int tile_of(const Tile& t, i64 rows) {
    constexpr int MOST = C > VECTORS / 2 ? 6 : 8;
    if (rows >= MOST) return tile<MOST, C>(t), MOST;
    if (rows >= 4) return tile<4, C>(t), 4;
    if (rows >= 2) return tile<2, C>(t), 2;
    return tile<1, C>(t), 1;
}

INLINE int tile_of(const Tile& t, i64 rows, int vectors) {
    if constexpr (VECTORS == 4)
        if (vectors > 2) return vectors == 4 ? tile_of<4>(t, rows) : tile_of<3>(t, rows);
    return vectors == 2 ? tile_of<2>(t, rows) : tile_of<1>(t, rows);
}

// Copies `width` columns of b to every `step`-th vector of `to`.
static void pack_vector(
    const float* b, const Place* rows, i64 depth, const Place* columns, int width, Floats* to, int step) {
    if (columns->run >= width) {
        b += columns->offset;
        for (i64 k = 0; k < depth; k++) to[k * step] = load(b + rows[k].offset, width);
        return;
    }
    for (i64 k = 0; k < depth;) {
        const int height = least(least(V, rows[k].run), depth - k);
        const float* from = b + rows[k].offset;
        if (height > 2) {
            Floats square[V];
            UNROLL for (int j = 0; j < V; j++)
                square[j] = load(from + columns[least(j, width - 1)].offset, height);
            transpose_square(square);
            UNROLL for (int r = 0; r < V; r++)
                if (r < height) to[(k + r) * step] = square[r];
            k += height;
        } else {
            float* row = (float*)(to + k++ * step);
            *(Floats*)row = Floats{};
            for (int j = 0; j < width; j++) row[j] = from[columns[j].offset];
        }
    }
}

INLINE void pack(const float* b, const Place* rows, i64 depth, const Place* columns, int width, Floats* to) {
    if (width == PANEL && columns->run >= PANEL)
        for (i64 k = 0; k < depth; k++)
            UNROLL for (int j = 0; j < VECTORS; j++)
                *to++ = load(b + rows[k].offset + columns->offset + j * V, V);
    else
        for (int j = 0, step = (width + V - 1) / V; j < step; j++)
            pack_vector(b, rows, depth, columns + j * V, least(V, width - j * V), to + j, step);
}

// The same as `tile_of`, for columns of c that do not lie side by side.
static int scattered_tile(Tile t, i64 rows, int width) {
    Floats sums[8 * VECTORS];
    Place own_rows[8], own_columns[PANEL];
    const Tile wanted = t;
    for (int r = 0; r < 8; r++) own_rows[r].offset = r * PANEL;
    for (int j = 0; j < PANEL; j += V) own_columns[j].offset = j;
    t.c = (float*)sums, t.rows = own_rows, t.columns = own_columns, t.adds = false;
    const int done = tile_of(t, rows, (width + V - 1) / V);
    for (int r = 0; r < done; r++)
        for (int j = 0; j < width; j++) {
            float& to = wanted.c[wanted.rows[r].offset + wanted.columns[j].offset];
            to = (wanted.adds ? to : 0) + t.c[r * PANEL + j];
        }
    return done;
}

// `t` has the block's part of a. Its part of b is packed a panel at a time.
static void block(const Product& p, const float* b, Tile t, i64 top, i64 rows, i64 left, i64 right, i64 k) {
    Floats packed[DEPTH * VECTORS];
    Rounded rounded;
    const i64 depth = t.depth;
    round_a(t, rows, rounded);
    const float* a = t.a;
    for (i64 n = left; n < right; n += PANEL) {
        const int width = least(PANEL, right - n), vectors = (width + V - 1) / V;
        pack(b, p.b_rows + k, depth, p.b_columns + n, width, packed);
        round_b(packed, depth, vectors);
        bool adjacent = true;
        for (int j = 0; j < width; j += V) adjacent &= p.c_columns[n + j].run >= least(V, width - j);
        t.b = (float*)packed, t.columns = p.c_columns + n, t.last_width = width - (vectors - 1) * V;
        for (i64 m = 0; m < rows;) {
            t.a = a + m * t.a_row, t.rows = p.c_rows + top + m;
            m += adjacent ? tile_of(t, rows - m, vectors) : scattered_tile(t, rows - m, width);
        }
    }
}

KERNEL(product) {
    const Product& p = *(const Product*)numbers;
    const i64 top = first * p.unit_rows, bottom = p.unit_rows ? last * p.unit_rows : p.m;
    const i64 left = p.unit_rows ? 0 : first * UNIT, right = p.unit_rows ? p.n : least(p.n, last * UNIT);
    // Blocks hold whole units, so that overlapping entries of c are always added in the same order.
    const i64 rows = p.unit_rows ? ROWS - ROWS % p.unit_rows : ROWS;
    for (i64 n = left; n < right; n += COLUMNS)
        for (i64 m = top; m < bottom; m += rows)
            for (i64 k = 0; k < p.k; k += DEPTH) {
                Tile t = {(float*)arrays[0] + m * p.a_row + k * p.a_column, nullptr, p.a_row, p.a_column};
                t.depth = least(DEPTH, p.k - k), t.c = (float*)arrays[2], t.adds = p.adds || k;
                block(p, (float*)arrays[1], t, m, least(rows, bottom - m), n, least(right, n + COLUMNS), k);
            }
}
