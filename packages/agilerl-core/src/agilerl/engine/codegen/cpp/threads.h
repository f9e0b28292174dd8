// Runs programs. Threads first take whole rows of a job, such as members, and when none is left they
// help with the steps of those in progress. Any number may join at any time, to the same result.

#ifdef _WIN32
extern "C" __declspec(dllimport) int SwitchToThread();
#define sched_yield SwitchToThread
#else
extern "C" int sched_yield();
#endif

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define TAKE(x) __atomic_fetch_add(&(x), 1, __ATOMIC_RELAXED)

// These four are filled in by library.py.
struct Operand { i64 base, offset; };  // base 0 is address zero, 1 the scratch, and then the inputs
struct Step {
    void (*kernel)(ARGUMENTS);  // null for a test, which skips `units` steps unless a % b is 0
    i64 units, parts, count;
    const Operand* operands;
    const i64* numbers;
};
struct Input { i64 address, by_row, by_call, by_owner; };  // strides in bytes
struct Job {
    const Step* steps;
    i64 length, widest;  // the number of steps, and the most operands of one
    const Input* inputs;
    i64 count;
    const i64 *calls, *owners;
    i64 rows;
    struct Team* teams;  // one for each row, or null if no step is worth sharing
    i64 taken;
};

constexpr int MOST_HELPERS = 30;
enum { IDLE, OFFERED, TAKEN };
struct alignas(64) Offer { i64 state, first, last; const Step* step; char* const* arrays; };
struct Team {
    alignas(64) i64 helpers;
    alignas(64) i64 finished;
    Offer offers[MOST_HELPERS];
};

// Waits are mostly shorter than a microsecond. In a longer one, the other thread may need this core.
INLINE void pause(int& waited) {
    if (++waited > 200) sched_yield();
#ifdef __SSE__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

static bool accept(Offer& offer) {
    i64 state = OFFERED;
    if (LOAD(offer.state) != state ||
        !__atomic_compare_exchange_n(&offer.state, &state, TAKEN, false, __ATOMIC_ACQUIRE, 0))
        return false;
    offer.step->kernel(offer.arrays, offer.step->numbers, offer.first, offer.last);
    STORE(offer.state, IDLE);
    return true;
}

// Each helper is offered the same part of every step, which is then mostly in its own cache.
static void share(const Step& step, char* const* arrays, Team& team, i64 parts) {
    for (i64 part = 1; part < parts; part++) {
        Offer& offer = team.offers[part - 1];
        offer.first = step.units * part / parts, offer.last = step.units * (part + 1) / parts;
        offer.step = &step, offer.arrays = arrays;
        STORE(offer.state, OFFERED);
    }
    step.kernel(arrays, step.numbers, 0, step.units / parts);
    for (i64 part = 1; part < parts; part++) accept(team.offers[part - 1]);
    for (i64 part = 1; part < parts; part++)
        for (int waited = 0; LOAD(team.offers[part - 1].state) != IDLE;) pause(waited);
}

static void lead(const Job& job, i64 row, char* scratch) {
    char** bases = (char**)__builtin_alloca(sizeof(char*) * (job.count + 2 + job.widest));
    char** arrays = bases + job.count + 2;
    Team* team = job.teams ? job.teams + row : nullptr;
    bases[0] = nullptr, bases[1] = scratch;
    for (i64 call = 0; call < job.calls[row]; call++) {
        for (i64 i = 0; i < job.count; i++) {
            const Input& x = job.inputs[i];
            const i64 offset = row * x.by_row + call * x.by_call + job.owners[row] * x.by_owner;
            bases[i + 2] = (char*)(x.address + offset);
        }
        for (const Step* step = job.steps; step < job.steps + job.length; step++) {
            for (i64 i = 0; i < step->count; i++)
                arrays[i] = (char*)((i64)bases[step->operands[i].base] + step->operands[i].offset);
            const i64 helpers = team && step->parts > 1 ? LOAD(team->helpers) : 0;
            if (!step->kernel)
                step += *(i64*)arrays[0] % *(i64*)arrays[1] ? step->units : 0;
            else if (helpers)
                share(*step, arrays, *team, least(step->parts, least(helpers, MOST_HELPERS) + 1));
            else
                step->kernel(arrays, step->numbers, 0, step->units);
        }
    }
    if (team) STORE(team->finished, 1);
}

// The unfinished row that has the fewest helpers, if it can use another.
static Team* neediest(Job* const* jobs, i64 count) {
    Team* found = nullptr;
    i64 fewest = MOST_HELPERS;
    for (i64 i = 0; i < count; i++)
        for (i64 row = 0; jobs[i]->teams && row < jobs[i]->rows; row++) {
            Team& team = jobs[i]->teams[row];
            if (const i64 helpers = LOAD(team.helpers); !LOAD(team.finished) && helpers < fewest)
                found = &team, fewest = helpers;
        }
    return found;
}

EXPORT i64 team_bytes() { return sizeof(Team); }

// The moments of dead units decay into denormal numbers, which are slow. This mode takes them for 0.
#ifdef __SSE__
constexpr i64 FLUSHING = 0x8040;
INLINE i64 float_mode() { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(i64 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
constexpr i64 FLUSHING = 1 << 24;
INLINE i64 float_mode() { i64 mode; asm volatile("mrs %0, fpcr" : "=r"(mode)); return mode; }
INLINE void set_float_mode(i64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr i64 FLUSHING = 0;
INLINE i64 float_mode() { return 0; }
INLINE void set_float_mode(i64) {}
#endif

EXPORT void run(Job* const* jobs, i64 count, char* scratch) {
    const i64 mode = float_mode();
    set_float_mode(mode | FLUSHING);
    for (i64 i = 0; i < count; i++)
        for (i64 row; (row = TAKE(jobs[i]->taken)) < jobs[i]->rows;) lead(*jobs[i], row, scratch);
    while (Team* team = neediest(jobs, count))
        if (const i64 rank = TAKE(team->helpers); rank < MOST_HELPERS)
            for (int waited = 0; !LOAD(team->finished);)
                if (accept(team->offers[rank])) waited = 0;
                else pause(waited);
    set_float_mode(mode);
}
