"""SIMD values at compile time: arithmetic on `Lanes` emits LLVM instructions."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from autodiff.kernels.cpu.simd.target import TARGET
from autodiff.kernels.formula import COMPARISONS

BIT, INT16, INT32, INT64 = ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def bit_width(element: ir.Type) -> int:
    """The size of a scalar LLVM type, in bits."""
    return element.width if isinstance(element, ir.IntType) else 32 if element == ir.FloatType() else 64


def suffix(vector: ir.VectorType) -> str:
    """How the names of LLVM's intrinsics spell a vector type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call a function by name, declaring it from its arguments."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), args)


class Lanes:
    """A vector of floats, integers or truth values. The other operand of an operator may be a Python number."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.element, self.count = value.type.element, value.type.count
        self.is_float = not isinstance(self.element, ir.IntType)
        self.bits = bit_width(self.element)

    @staticmethod
    def splat(builder: ir.IRBuilder, scalar: ir.Value, count: int) -> "Lanes":
        """`scalar` in every lane."""
        first = builder.insert_element(ir.VectorType(scalar.type, count)(ir.Undefined), scalar, INT32(0))
        return Lanes(builder, builder.shuffle_vector(first, first, ir.VectorType(INT32, count)(None)))

    def wrap(self, value: ir.Value) -> "Lanes":
        return Lanes(self.builder, value)

    def like(self, other: Any) -> "Lanes":
        """A number or other lanes, in this type."""
        if isinstance(other, Lanes):
            return other.to(self.element)
        return self.wrap(self.value.type([float(other) if self.is_float else int(other)] * self.count))

    def to(self, element: ir.Type) -> "Lanes":
        """The same numbers in another type."""
        if element == self.element:
            return self
        if element == BIT:
            return self != 0
        to_float, wider = not isinstance(element, ir.IntType), bit_width(element) > self.bits
        if self.is_float:
            name = "fptosi" if not to_float else "fpext" if wider else "fptrunc"
        elif self.bits <= 8:  # truth values and bytes have no sign
            name = "uitofp" if to_float else "zext"
        else:
            name = "sitofp" if to_float else "sext" if wider else "trunc"
        return self.wrap(getattr(self.builder, name)(self.value, ir.VectorType(element, self.count)))

    def reinterpret(self) -> "Lanes":
        """The bits of floats as integers, or the reverse."""
        element = ir.IntType(self.bits) if self.is_float else ir.FloatType() if self.bits == 32 else ir.DoubleType()
        return self.wrap(self.builder.bitcast(self.value, ir.VectorType(element, self.count)))

    def call(self, name: str, *others: Any) -> "Lanes":
        """One of LLVM's lane-by-lane intrinsics, such as sqrt."""
        args = [self.value, *(self.like(other).value for other in others)]
        return self.wrap(call_llvm(self.builder, f"llvm.{name}.{suffix(self.value.type)}", self.value.type, *args))

    def shuffle(self, other: "Lanes", picks: list[int]) -> "Lanes":
        """The lanes numbered `picks` of this vector followed by `other`."""
        return self.wrap(self.builder.shuffle_vector(self.value, other.value, ir.VectorType(INT32, len(picks))(picks)))

    def pieces(self, count: int) -> list["Lanes"]:
        """These lanes, `count` at a time."""
        if count == self.count:
            return [self]
        return [self.shuffle(self, [*range(start, start + count)]) for start in range(0, self.count, count)]

    @staticmethod
    def joined(pieces: Sequence["Lanes"]) -> "Lanes":
        """The reverse of `pieces`, for a power of two of them."""
        if len(pieces) == 1:
            return pieces[0]
        first, second = Lanes.joined(pieces[: len(pieces) // 2]), Lanes.joined(pieces[len(pieces) // 2 :])
        return first.shuffle(second, [*range(2 * first.count)])

    def unless(self, rare: "Lanes", instead: Callable[[], "Lanes"]) -> "Lanes":
        """These lanes, but those of `instead()` where `rare` holds. That is computed only if it holds somewhere."""
        builder, bits, before = self.builder, ir.IntType(self.count), self.builder.block
        with builder.if_then(builder.icmp_unsigned("!=", builder.bitcast(rare.value, bits), bits(0)), likely=False):
            other, inside = builder.select(rare.value, instead().value, self.value), builder.block
        result = builder.phi(self.value.type)
        result.add_incoming(self.value, before)
        result.add_incoming(other, inside)
        return self.wrap(result)

    def __neg__(self) -> "Lanes":
        return self.wrap(self.builder.fneg(self.value)) if self.is_float else 0 - self

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def __abs__(self) -> "Lanes":
        return self.call("fabs")

    __add__: Callable[..., Any]
    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__ = NotImplemented
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
    __eq__: Callable[..., Any]
    __ne__: Callable[..., Any]


def unify(x: Any, y: Any) -> tuple[Lanes, Lanes]:
    """Both in the wider of their types; floats outrank integers."""
    widest = max((v for v in (x, y) if isinstance(v, Lanes)), key=lambda v: (v.is_float, v.bits))
    return widest.like(x), widest.like(y)


def _define_arithmetic(name: str, on_floats: str, on_integers: str) -> None:
    def emit(x: Any, y: Any) -> Lanes:
        x, y = unify(x, y)
        if x.is_float:
            # "contract" allows fused multiply-adds, and unlike fastmath assumes nothing about NaN or infinity.
            return x.wrap(getattr(x.builder, on_floats)(x.value, y.value, flags=("contract",)))
        return x.wrap(getattr(x.builder, on_integers)(x.value, y.value))

    setattr(Lanes, f"__{name}__", emit)
    setattr(Lanes, f"__r{name}__", lambda x, y: emit(y, x))


def _define_comparison(name: str, sign: str) -> None:
    def emit(x: Any, y: Any) -> Lanes:
        x, y = unify(x, y)
        on_floats = x.builder.fcmp_unordered if sign == "!=" else x.builder.fcmp_ordered
        return x.wrap((on_floats if x.is_float else x.builder.icmp_signed)(sign, x.value, y.value))

    setattr(Lanes, f"__{name}__", emit)


for _name, _on_floats, _on_integers in [
    ("add", "fadd", "add"),
    ("sub", "fsub", "sub"),
    ("mul", "fmul", "mul"),
    ("truediv", "fdiv", ""),
    ("and", "", "and_"),
    ("or", "", "or_"),
    ("xor", "", "xor"),
    ("lshift", "", "shl"),
    ("rshift", "", "ashr"),
]:
    _define_arithmetic(_name, _on_floats, _on_integers)
for _name, _sign in COMPARISONS.items():
    _define_comparison(_name, _sign)


def transposed(rows: list[Lanes]) -> list[Lanes]:
    """The columns of a square of vectors."""
    count = len(rows)
    low = [i // 2 + i % 2 * count for i in range(count)]
    high = [pick + count // 2 for pick in low]
    for _ in range(count.bit_length() - 1):
        pairs = zip(rows[: count // 2], rows[count // 2 :], strict=True)
        rows = [top.shuffle(bottom, picks) for top, bottom in pairs for picks in (low, high)]
    return rows


class Mask(Lanes):
    """Truth values that hold in the lanes before number `limit`, an int64."""

    limit: ir.Value


def first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int) -> Mask:
    """True in the first `count` of `lanes` lanes."""
    clipped = call_llvm(builder, "llvm.smin.i64", INT64, count, INT64(lanes))
    if TARGET.has_mask_registers and lanes < 64:
        # Scalar instructions make these bits, and leave the vector units to the arithmetic.
        shift = call_llvm(builder, "llvm.smax.i64", INT64, clipped, INT64(0))
        bits = builder.trunc(builder.sub(builder.shl(INT64(1), shift), INT64(1)), ir.IntType(lanes))
        mask = Mask(builder, builder.bitcast(bits, ir.VectorType(BIT, lanes)))
    else:
        limit = Lanes.splat(builder, builder.trunc(clipped, INT32), lanes)
        mask = Mask(builder, (limit.wrap(limit.value.type(list(range(lanes)))) < limit).value)
    mask.limit = count
    return mask


def _lane_by_lane(mask: Mask, pointer: ir.Value, start: ir.Value, step: Callable) -> ir.Value:
    """Emit `value = step(value, lane, address)` for each lane of a mask in turn, and give the last value.

    This is for targets without masked moves. LLVM would build the mask in a vector there, and then test its bits.
    """
    builder, value = mask.builder, start
    first = builder.bitcast(pointer, start.type.element.as_pointer())
    done, exits = builder.append_basic_block(), []
    for lane in range(mask.count):
        exits.append((value, builder.block))
        inside = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed(">", mask.limit, INT64(lane)), inside, done)
        builder.position_at_end(inside)
        value = step(value, INT32(lane), builder.gep(first, [INT64(lane)]))
    exits.append((value, builder.block))
    builder.branch(done)
    builder.position_at_end(done)
    result = builder.phi(start.type)
    for incoming in exits:
        result.add_incoming(*incoming)
    return result


def read(builder: ir.IRBuilder, pointer: ir.Value, element: ir.Type, lanes: int, mask: Mask | None = None) -> Lanes:
    """Load a vector. Lanes outside `mask` are zero, and their memory is not touched."""
    vector = ir.VectorType(element, lanes)
    address = builder.bitcast(pointer, vector.as_pointer())

    def load_lane(value: ir.Value, lane: ir.Value, at: ir.Value) -> ir.Value:
        return builder.insert_element(value, builder.load(at, align=1), lane)

    if mask is None:
        return Lanes(builder, builder.load(address, align=1))
    if not TARGET.has_masked_moves:
        return Lanes(builder, _lane_by_lane(mask, pointer, vector(None), load_lane))
    name = f"llvm.masked.load.{suffix(vector)}.p0"
    return Lanes(builder, call_llvm(builder, name, vector, address, INT32(1), mask.value, vector(None)))


def write(pointer: ir.Value, lanes: Lanes, mask: Mask | None = None) -> None:
    """Store a vector, or the lanes of it that are in `mask`."""
    builder, vector = lanes.builder, lanes.value.type
    address = builder.bitcast(pointer, vector.as_pointer())

    def store_lane(value: ir.Value, lane: ir.Value, at: ir.Value) -> ir.Value:
        builder.store(builder.extract_element(value, lane), at, align=1)
        return value

    if mask is None:
        builder.store(lanes.value, address, align=1)
    elif not TARGET.has_masked_moves:
        _lane_by_lane(mask, pointer, lanes.value, store_lane)
    else:
        name = f"llvm.masked.store.{suffix(vector)}.p0"
        call_llvm(builder, name, ir.VoidType(), lanes.value, address, INT32(1), mask.value)
