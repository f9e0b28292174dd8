// Kernels that only move data.

// From [rows, columns] with a stride for its rows, to a contiguous [columns, rows].
template <class T> INLINE void transposed(ARGUMENTS) {
    const i64 rows = numbers[0], columns = least(numbers[1], last * UNIT), stride = numbers[2];
    for (i64 j = first * UNIT; j < columns; j += V)
        for (i64 i = 0; i < rows; i += V) {
            const T* from = (T*)arrays[0] + i * stride + j;
            T* to = (T*)arrays[1] + j * rows + i;
            const int height = least(V, rows - i), width = least(V, columns - j);
            Floats square[V];
            UNROLL for (int r = 0; r < V; r++)
                square[r] = load(from + least(r, height - 1) * stride, width);
            transpose_square(square);
            UNROLL for (int r = 0; r < V; r++)
                if (r < width) store(to + r * rows, square[r], height);
        }
}

KERNEL(transpose_floats) { transposed<float>(arrays, numbers, first, last); }
KERNEL(transpose_bytes) { transposed<flag>(arrays, numbers, first, last); }

// result[i] = table[indices[i]]. An index out of range gives NaN, since nothing can be raised here.
KERNEL(take_rows) {
    const i64 rows = numbers[0], width = numbers[1], *indices = (i64*)arrays[1];
    for (i64 i = first; i < last; i++) {
        float* to = (float*)arrays[2] + i * width;
        if (0 <= indices[i] && indices[i] < rows)
            __builtin_memcpy(to, (float*)arrays[0] + indices[i] * width, 4 * width);
        else
            for (i64 j = 0; j < width; j++) to[j] = __builtin_nanf("");
    }
}

// table[indices[i]] += values[i], for those rows of the table that are this call's units.
KERNEL(add_rows) {
    const i64 count = numbers[0], width = numbers[1], *indices = (i64*)arrays[1];
    for (i64 i = 0; i < count; i++)
        if (first <= indices[i] && indices[i] < last) {
            const float* from = (float*)arrays[0] + i * width;
            float* to = (float*)arrays[2] + indices[i] * width;
#pragma omp simd
            for (i64 j = 0; j < width; j++) to[j] += from[j];
        }
}
