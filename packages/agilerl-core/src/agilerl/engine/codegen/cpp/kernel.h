// What all compiled code starts with. It includes nothing, which keeps compiling quick.

typedef long long i64;
typedef unsigned char flag;
#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C"
#endif
#define INLINE static inline __attribute__((always_inline))

// Every step of a program is a call of this form: its arrays, its numbers, and which of its units
// of work to do. A unit gives the same result whichever others are done with it.
#define ARGUMENTS char* const* arrays, const i64* numbers, i64 first, i64 last
#define KERNEL(name) EXPORT void name(ARGUMENTS)

// The columns or elements in a unit: one cache line of floats.
constexpr i64 UNIT = 16;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
