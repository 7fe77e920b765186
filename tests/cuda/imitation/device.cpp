// The device: its memory, and a grid of threads that are coroutines. Every load and store of a kernel is checked.
// It is compiled after builtins.h.
#include <map>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace {
constexpr int MOST_THREADS = 1024, ALIGNMENT = 256;
struct Thread { jmp_buf start, resume; bool done; double offered; char stack[1 << 15]; };
Thread threads[MOST_THREADS];
jmp_buf scheduler;
std::map<const char*, size_t> allocations;
const Kernel* running;
const char* fault;
alignas(16) char arguments[4096];

// Each thread stays in this function for good. Jumps are used after its start, as switching contexts calls the system.
void serve() {
    if (_setjmp(threads[threadIdx.x].start)) running->run(arguments);
    threads[threadIdx.x].done = true;
    _longjmp(scheduler, 1);
}

void switch_to(jmp_buf place) {
    if (!_setjmp(scheduler)) _longjmp(place, 1);
}

__attribute__((constructor)) void start_threads() {
    for (threadIdx.x = 0; threadIdx.x < MOST_THREADS; threadIdx.x++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {threads[threadIdx.x].stack, 0, sizeof(Thread::stack)};
        makecontext(&context, serve, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

// The last thread goes first, so that a kernel that counts on the natural order fails.
void run_block() {
    for (bool first = true, waiting = true; waiting; first = false) {
        waiting = false;
        for (threadIdx.x = blockDim.x; threadIdx.x-- && !fault;) {
            Thread& thread = threads[threadIdx.x];
            if (first) thread.done = false;
            if (!thread.done) switch_to(first ? thread.start : thread.resume);
            waiting |= !thread.done;
        }
    }
}

bool within(const char* at, size_t size, const void* start, const void* stop) { return at >= start && at + size <= stop; }
}  // namespace

extern "C" {
// Fresh memory holds NaN or -1, and a gap follows it.
char* allocate(size_t size) {
    char* start = (char*)aligned_alloc(ALIGNMENT, (size / ALIGNMENT + 2) * ALIGNMENT);
    allocations[start] = size;
    return (char*)memset(start, 0xff, size);
}

void release(char* start) {
    allocations.erase(start);
    free(start);
}

bool is_allocated(const char* at, size_t size) {
    auto block = allocations.upper_bound(at);
    return block-- != allocations.begin() && within(at, size, block->first, block->first + block->second);
}

// Returns what went wrong, or null.
const char* launch(const Kernel* kernel, unsigned across, unsigned down, unsigned size, const char* given) {
    if (!across || !down || down > 65535 || size > MOST_THREADS) return "an invalid configuration";
    if (kernel->argument_bytes > sizeof(arguments)) return "too many arguments";
    running = kernel, fault = nullptr, gridDim = {across, down}, blockDim = {size, 1};
    memcpy(arguments, given, kernel->argument_bytes);
    for (blockIdx.y = down; blockIdx.y--;)
        for (blockIdx.x = across; blockIdx.x--;) run_block();
    return fault;
}

void __syncthreads() {
    if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

double shuffle(double value, int mask) {
    threads[threadIdx.x].offered = value;
    __syncthreads();
    value = threads[threadIdx.x ^ mask].offered;
    __syncthreads();
    return value;
}

// Under -fsanitize=kernel-address, the compiler calls these hooks before each access.
static void check(const char* at, size_t size, size_t alignment) {
    const Thread* thread = threads + threadIdx.x;
    if (within(at, size, thread, thread + 1) || within(at, size, running->start, running->stop)) return;
    if (within(at, size, arguments, arguments + sizeof(arguments))) return;
    for (const Dimensions* own : {&threadIdx, &blockIdx, &blockDim, &gridDim})
        if (within(at, size, own, own + 1)) return;
    fault = !is_allocated(at, size) ? "an illegal memory access" : size_t(at) % alignment ? "a misaligned address" : nullptr;
    if (fault) _longjmp(scheduler, 1);
}
#define HOOKS(size) \
    void __asan_load##size##_noabort(const char* at) { check(at, size, size); } \
    void __asan_store##size##_noabort(const char* at) { check(at, size, size); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(const char* at, size_t size) { check(at, size, 1); }
void __asan_storeN_noabort(const char* at, size_t size) { check(at, size, 1); }

// The functions that CUDA has and C lacks.
double rsqrt(double x) { return 1 / sqrt(x); }

double erfcx(double x) {
    const long double wide = x, small = 1 / (2 * wide * wide);
    if (x > 100) return (1 - small * (1 - 3 * small * (1 - 5 * small))) / (wide * __builtin_sqrtl(__builtin_acosl(-1)));
    return __builtin_expl(wide * wide) * __builtin_erfcl(wide);
}

double erfinv(double y) {
    if (!(y * y < 1)) return y / (y * y == 1 ? 0 : __builtin_nan(""));
    long double x = 0;
    for (int step = 0; step < 60; step++)
        x -= (__builtin_erfl(x) - y) * __builtin_expl(x * x) * __builtin_sqrtl(__builtin_acosl(-1)) / 2;
    return x;
}
}
