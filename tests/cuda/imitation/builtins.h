// What CUDA gives a kernel, for a C++ compiler. It includes no header, which would take longer than the kernel does.
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct Dimensions { unsigned x, y; };
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;
extern "C" void __syncthreads();
extern "C" double shuffle(double value, int mask);
template <class T> T __shfl_xor_sync(unsigned, T value, int mask) { return shuffle(value, mask); }

// Threads take turns only at barriers, so every statement is atomic.
template <class T> T atomicAdd(T* at, T x) { T old = *at; *at = old + x; return old; }
template <class T> T atomicMax(T* at, T x) { T old = *at; *at = old < x ? x : old; return old; }
template <class T> T atomicCAS(T* at, T seen, T x) { T old = *at; *at = old == seen ? x : old; return old; }
template <class T, class U> auto min(T x, U y) { return x < y ? x : y; }
template <class T, class U> auto max(T x, U y) { return x > y ? x : y; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

#define UNARY(f) extern "C" double f(double); inline float f(float x) { return f(double(x)); }
#define BINARY(f) extern "C" double f(double, double); inline float f(float x, float y) { return f(double(x), double(y)); }
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos) UNARY(cosh) UNARY(erf)
UNARY(erfc) UNARY(erfcx) UNARY(erfinv) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(floor) UNARY(log) UNARY(log10)
UNARY(log1p) UNARY(log2) UNARY(rint) UNARY(rsqrt) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh)
BINARY(atan2) BINARY(copysign) BINARY(fmod) BINARY(hypot) BINARY(pow)

// A compiled kernel, and the memory of its own library, which holds its constants and what it shares in a block.
struct Kernel { void (*run)(const void*); unsigned long argument_bytes; const char *start, *stop; };
extern const char __ehdr_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));
template <class Arguments> constexpr Kernel described(void (*)(Arguments), void (*run)(const void*)) {
    return {run, sizeof(Arguments), __ehdr_start, _end};
}
template <class Arguments> void call(void (*kernel)(Arguments), const void* at) { kernel(*(const Arguments*)at); }
#define EXPORT(name) extern "C" const Kernel exported = described(name, [](const void* at) { call(name, at); });
