"""CUDA source: a kernel around its body, the offsets of an element, and formulas as statements."""

import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from autodiff import dtypes
from autodiff.kernels.buffers import extent
from autodiff.kernels.cuda.array import ALIGNMENT
from autodiff.kernels.formula import Formula, Symbol
from autodiff.kernels.strided import Buffer

_NUMBERS = {
    "bool": "bool", "int8": "signed char", "uint8": "unsigned char", "int16": "short", "uint16": "unsigned short",
    "int32": "int", "uint32": "unsigned", "int64": "long long", "uint64": "unsigned long long", "float32": "float",
    "float64": "double",
}  # fmt: skip
# These dtypes are only moved, never computed with.
_TYPES = _NUMBERS | {"float16": "unsigned short", "complex64": "Pack<float, 2>", "complex128": "Pack<double, 2>"}

_FUNCTIONS = (
    "acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfcx erfinv exp exp2 expm1 floor log log10 log1p log2 "
    "rsqrt sin sinh sqrt tan tanh"
)
_FLOAT_ATOMS = {
    **{name: f"{name}(T({{0}}))" for name in _FUNCTIONS.split()},
    **{name: f"{name}(T({{0}}), T({{1}}))" for name in ("atan2", "copysign", "fmod", "hypot", "pow")},
    **{name: f"bool({name}(T({{0}})))" for name in ("isinf", "signbit")},
    "floor_divide": "floored_quotient(T({0}), T({1}))",
    "remainder": "floored_remainder(T({0}), T({1}))",
    "round": "rint(T({0}))",
    "sigmoid": "1 / (1 + exp(-T({0})))",
}
_ATOMS = {
    "where": "{0} ? {1} : {2}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "abs": "{0} <= 0 ? 0 - {0} : {0}",
    "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "conj": "{0}",
    "zero": "0",
    # Fusion casts each value to the dtype that it would have been stored in, which is that of the loop.
    **dict.fromkeys(_NUMBERS, "T({0})"),
}

_PRELUDE = """\
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T v[N]; };
template <int N, class T> __device__ Pack<T, N> load(const T* at) { return *(const Pack<T, N>*)at; }
template <int N, class T> __device__ void store(T* at, Pack<T, N> pack) { *(Pack<T, N>*)at = pack; }
// Truth values stay so, and all else takes the dtype of the computation.
template <class T> __device__ bool settled(bool x) { return x; }
template <class T, class X> __device__ T settled(X x) { return T(x); }
__device__ bool inverted(bool x) { return !x; }
__device__ bool both(bool x, bool y) { return x && y; }
__device__ bool either(bool x, bool y) { return x || y; }
template <class X> __device__ X inverted(X x) { return ~x; }
template <class X, class Y> __device__ auto both(X x, Y y) { return x & y; }
template <class X, class Y> __device__ auto either(X x, Y y) { return x | y; }
// Python's % and //. Both start from the exact remainder, since x / y may round up to a whole number.
template <class T> __device__ T floored_remainder(T x, T y) {
    const T rest = fmod(x, y);
    return rest == 0 ? copysign(T(0), y) : (rest < 0) != (y < 0) ? rest + y : rest;
}
template <class T> __device__ T floored_quotient(T x, T y) {
    const T rest = fmod(x, y), nearly = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0)), whole = floor(nearly);
    return y == 0 ? x / y : nearly == 0 ? copysign(T(0), x / y) : whole + (nearly - whole > T(0.5));
}
#define INFINITE __longlong_as_double(0x7ff0000000000000LL)
#define UNROLLED _Pragma("unroll")
#define THREAD (Index(blockIdx.x) * Index(blockDim.x) + Index(threadIdx.x))
"""
# Offsets up to here leave room in 32 bits for the threads past the end.
_NARROW = 1 << 30


def c_type(dtype: np.dtype) -> str:
    """The C++ type that holds an element."""
    return _TYPES[dtype.name]


def is_number(dtype: np.dtype) -> bool:
    """Whether generated kernels compute in this dtype."""
    return dtype in dtypes.EXACT or dtype in dtypes.KERNEL_FLOATS


def _reach(value: Any) -> int:
    if isinstance(value, Buffer):
        low, high = extent(value.shape, value.strides, 1)
        return max(high - low, value.size)
    return max(map(_reach, value)) if type(value) is list else abs(value) if type(value) is int else 0


def whole_kernel(name: str, body: str, threads: int, values: Mapping[str, Any]) -> tuple[str, list[Buffer], bytes]:
    """A kernel's source, the buffers whose addresses start its argument, and the rest of that argument.

    The body knows each value by name. A buffer is a pointer, None a null `T*`, an int an `Index`, a float a double,
    and a list an array of those. A dtype is a type, and bools and strings are fixed when it compiles.
    """
    pointers, numbers, heading, names = [], [], [], []
    buffers: list[Buffer] = []
    rest = b""
    for key, value in values.items():
        items, length = (value, f"[{len(value)}]") if type(value) is list else ([value], "")
        if isinstance(value, np.dtype):
            heading.append(f"typedef {c_type(value)} {key};")
        elif isinstance(value, bool | str):
            heading.append(f"#define {key} {str(value).lower()}")
        elif value is None:
            names.append(f"T* const {key} = nullptr;")
        elif isinstance(items[0], Buffer):
            pointers.append(f"{c_type(items[0].dtype)}* {key}{length};")
            names.append(f"const auto {key} = arguments.{key};")
            buffers += items
        else:
            kind, code = ("double", "d") if isinstance(items[0], float) else ("long long", "q")
            numbers.append(f"{kind} {key}{length};")
            names.append(f"const {'Index' if type(value) is int else 'auto'} {key} = arguments.{key};")
            rest += struct.pack(f"{len(items)}{code}", *items)
    index = "int" if max(map(_reach, values.values())) < _NARROW else "long long"
    signature = f"void __launch_bounds__({threads}) {name}(const __grid_constant__ Arguments arguments)"
    lines = [
        f"{_PRELUDE}typedef {index} Index;\ntypedef unsigned {index} Count;",
        *heading,
        f"struct Arguments {{ {' '.join(pointers + numbers)} }};",
        f'extern "C" __global__ {signature} {{',
        *names,
        body,
        "}",
    ]
    return "\n".join(lines), buffers, rest


def offsets(counter: str, operands: Mapping[str, Buffer], lanes: int = 1) -> tuple[str, dict[str, int]]:
    """Statements that define `<name>_<counter>`, where group number `counter` of `lanes` elements lies in each buffer.

    The buffers have one shape, and are counted in C order. Also returns the numbers that the statements read.
    """
    shape = next(iter(operands.values())).shape
    last, numbers, lines = len(shape) - 1, {}, [f"Count {counter}_rest = {counter};"]
    for axis in range(last, 0, -1):
        size = f"{counter}_size{axis}"
        numbers[size] = shape[axis] // lanes if axis == last else shape[axis]
        lines.append(f"const Index {counter}{axis} = {counter}_rest % Count({size}); {counter}_rest /= Count({size});")
    lines.append(f"const Index {counter}0 = {counter}_rest;")
    for name, operand in operands.items():
        terms = []
        for axis, stride in enumerate(operand.strides):
            if axis == last and stride == 1:
                terms.append(f"{counter}{axis} * {lanes}")
            elif stride:
                numbers[step := f"{name}_{counter}_step{axis}"] = stride * (lanes if axis == last else 1)
                terms.append(f"{counter}{axis} * {step}")
        lines.append(f"const Index {name}_{counter} = {' + '.join(terms) or 0};")
    return "\n".join(lines), numbers


def lanes_for(operands: Sequence[Buffer]) -> int:
    """How many neighbours along the last axis a thread can take in one load from each of these, or repeats."""
    lanes = min(ALIGNMENT // max(operand.dtype.itemsize for operand in operands), 4)

    def suits(x: Buffer) -> bool:
        aligned = x.offset % (lanes * x.dtype.itemsize) == 0 and not any(step % lanes for step in x.strides[:-1])
        return x.strides[-1] == 0 or (x.strides[-1] == 1 and aligned)

    return lanes if operands[0].shape[-1] % lanes == 0 and all(map(suits, operands)) else 1


def loading(name: str, at: str, operand: Buffer, lanes: int) -> tuple[str, str]:
    """A statement that loads a thread's elements of a buffer, and the expression for the one in `lane`."""
    width = lanes if operand.strides[-1] else 1
    return f"const auto {name}_in = load<{width}>({name} + {at});", f"{name}_in.v[{'lane' if width > 1 else 0}]"


def translates(formula: Formula, dtype: np.dtype) -> bool:
    """Whether `statements` can write a formula in this dtype."""
    known = _ATOMS.keys() | (_FLOAT_ATOMS.keys() if dtype in dtypes.FLOATING else set())
    plain = all(isinstance(result, Symbol) for result in formula.results) and "j)" not in formula.source
    return plain and is_number(dtype) and formula.atoms.keys() <= known


def _expression(python: str) -> str:
    # Numbers lose their brackets until the line has been taken apart.
    python = re.sub(r"float\('(-?\w+)'\)|(?<!\w)\(([-+.\w]+)\)", lambda found: f"[{found[1] or found[2]}]", python)
    if call := re.fullmatch(r"(\w+)\((.*)\)", python):
        python = (_ATOMS | _FLOAT_ATOMS)[call[1]].format(*call[2].split(", "))
    elif pair := re.fullmatch(r"(\S+) ([&|]) (\S+)", python):
        python = f"{'both' if pair[2] == '&' else 'either'}({pair[1]}, {pair[3]})"
    elif python.startswith("~"):
        python = f"inverted({python[1:]})"
    special = {"True": "true", "False": "false", "inf": "INFINITE", "-inf": "-INFINITE", "nan": "INFINITE * 0"}
    return re.sub(r"\[(.*?)\]", lambda number: f"settled<T>({special.get(number[1], number[1])})", python)


def statements(formula: Formula, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    """A block that computes a formula of the expressions `inputs` in the type `T`.

    Each of `outputs` is a statement with a `{}` for its result.
    """
    lines = [f"const auto x{i} = settled<T>({value});" for i, value in enumerate(inputs)]
    for line in formula.source.splitlines()[1:-1]:
        name, _, python = line.strip().partition(" = ")
        lines.append(f"const auto {name} = settled<T>({_expression(python)});")
    lines += [output.format(result.name) for output, result in zip(outputs, formula.results, strict=True)]
    return "{\n" + "\n".join(lines) + "\n}"
