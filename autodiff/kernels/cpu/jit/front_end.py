"""Numba, as the front end: it reads a function's bytecode, infers its types, and lowers it to LLVM's instructions.

Kernels use only numbers, pointers, vectors and tuples, and never allocate or raise. So they get a target of their own,
as Numba's CUDA kernels do, with none of the passes, registries and wrappers that arrays and exceptions need. Each
function is lowered once for each set of types, unoptimised, and is later inlined into the kernels that call it.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numba  # noqa: F401  (waits for a thread that is importing it, as an import of its parts would not)
from llvmlite import ir
from numba.core import (
    analysis,
    base,
    bytecode,
    callconv,
    compiler,
    datamodel,
    funcdesc,
    interpreter,
    lowering,
    targetconfig,
    types,
    typing,
)
from numba.core.rewrites.static_getitem import RewriteConstGetitems
from numba.core.typed_passes import type_inference_stage
from numba.core.typing import templates
from numba.cpython import builtins, numbers, slicing, tupleobj  # noqa: F401  (each registers its lowerings)
from numba.np.numpy_support import as_dtype, from_dtype

from autodiff.kernels.cpu.jit.scalars import (
    NARROW_POINTER_OPERATORS,
    POINTER_OPERATORS,
    SCALAR_FUNCTIONS,
    VECTOR_OPERATORS,
)
from autodiff.kernels.cpu.simd.codegen import BIT, INT16, INT64, Lanes, call_llvm
from autodiff.kernels.cpu.simd.emitters import Address, Builder, Int, cell


class _Vector(types.Type):
    def __init__(self, llvm: ir.VectorType) -> None:
        self.llvm = llvm
        super().__init__(name=str(llvm))


class _NarrowPointer(types.CPointer):
    """A pointer to 16-bit floats of the dtype `stored`, whose items are float32."""

    def __init__(self, stored: Any) -> None:
        self.stored = stored
        super().__init__(types.float32)
        self.name = f"{stored}*"

    @property
    def key(self) -> Any:
        return self.stored


class _Callee(types.Callable, types.Dummy):
    """The type of one function: a helper, an emitter, or one of Python's, which may have a `builtin` type in Numba."""

    def __init__(self, function: Callable, builtin: Any = None) -> None:
        self.function, self.builtin = function, builtin
        super().__init__(name=function.__name__)

    @property
    def key(self) -> Callable:
        return self.function

    def meaning(self, kinds: Sequence) -> Callable | None:
        """The function of ours that a call with these types runs, if any."""
        if self.builtin is None:
            return SCALAR_FUNCTIONS.get(self.function, self.function)
        if any(isinstance(kind, _Vector) for kind in kinds):
            return VECTOR_OPERATORS.get(self.function)
        if isinstance(kinds[0], _NarrowPointer):
            return NARROW_POINTER_OPERATORS.get(self.function)
        return POINTER_OPERATORS.get(self.function) if isinstance(kinds[0], types.CPointer) else None

    def get_call_type(self, context: Any, args: Sequence, kws: Any) -> Any:
        assert not kws, "kernels pass arguments by position"
        return _signature(self, tuple(args))

    def get_call_signatures(self) -> tuple:
        return [], True

    def get_impl_key(self, signature: Any) -> Callable:
        return self.function


@functools.cache
def _signature(callee: _Callee, kinds: tuple) -> Any:
    if (function := callee.meaning(kinds)) is None:
        return callee.builtin.get_call_type(_typing, kinds, {})
    if hasattr(function, "emit") and not hasattr(function, "is_helper"):
        notes = [parameter.annotation for parameter in inspect.signature(function.emit).parameters.values()][1:]
        kinds = tuple(
            kind if note is int else _plain(kind, True) for kind, note in zip(kinds, [*notes, *kinds], strict=False)
        )
    else:
        kinds = tuple(_plain(kind, False) for kind in kinds)
    return _lowered(function, kinds).result(*kinds)


def _plain(kind: Any, widen: bool) -> Any:
    """A type without the constants in it, so that calls share their code. Emitters take only the widest integers."""
    if isinstance(kind, types.BaseTuple):
        return types.BaseTuple.from_types([_plain(item, widen) for item in kind], getattr(kind, "instance_class", None))
    return types.int64 if widen and isinstance(kind, types.Integer | types.Boolean) else types.unliteral(kind)


class _Typing(typing.BaseContext):
    def install_registry(self, registry: templates.Registry) -> None:
        # To make one overloaded attribute, such as `array.T`, Numba loads its whole CPU target, and SciPy's BLAS.
        lean = copy.copy(registry)
        lean.attributes = [x for x in registry.attributes if not issubclass(x, templates._OverloadAttributeTemplate)]
        super().install_registry(lean)

    def resolve_value_type(self, value: Any) -> Any:
        if callable(value) and (hasattr(value, "emit") or value in SCALAR_FUNCTIONS):
            return _Callee(value)
        if callable(value) and (builtin := self._lookup_global(value)) and isinstance(builtin, types.Function):
            return _Callee(value, builtin)
        return super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, args: Sequence, kws: Any) -> Any:
        if isinstance(function, _Callee):
            return function.get_call_type(self, args, kws)
        return super().resolve_function_type(function, args, kws)


class _Target(base.BaseContext):
    error_model = callconv.NumpyErrorModel(None)
    call_conv = SimpleNamespace(return_value=Builder.ret, return_user_exc=lambda builder, *_: builder.unreachable())

    def init(self) -> None:
        self.data_model_manager = datamodel.DataModelManager().chain(datamodel.default_manager)
        self.data_model_manager.register(_Callee, datamodel.models.OpaqueModel)
        self.data_model_manager.register(_Vector, lambda m, kind: datamodel.models.PrimitiveModel(m, kind, kind.llvm))
        self.data_model_manager.register(
            _NarrowPointer, lambda m, kind: datamodel.models.PrimitiveModel(m, kind, INT16.as_pointer())
        )
        super().refresh()

    def refresh(self) -> None:
        """What the user's own code registers with Numba later on is of no concern to kernels."""

    def codegen(self) -> None:
        return None

    def add_linking_libs(self, libraries: Sequence) -> None:
        assert not libraries

    def get_return_value(self, builder: Builder, kind: Any, value: ir.Value) -> ir.Value:
        return value

    def get_function(self, callee: Any, signature: Any, _firstcall: bool = True) -> Callable:
        if isinstance(callee, _Callee):
            if function := callee.meaning(signature.args):
                return lambda builder, args, place=None: _call(builder, _lowered(function, signature.args), args)
            if callee.function is range:
                return lambda builder, args, place=None: _range(builder, signature.return_type, args)
            callee = callee.builtin
        return super().get_function(callee, signature, False)


def _pack(builder: Builder, kind: Any, items: Sequence[ir.Value]) -> ir.Value:
    packed = _target.get_value_type(kind)(ir.Undefined)
    for i, item in enumerate(items):
        packed = builder.insert_value(packed, item, i)
    return packed


def _range(builder: Builder, kind: Any, args: Sequence[ir.Value]) -> ir.Value:
    zero, one = args[0].type(0), args[0].type(1)
    return _pack(builder, kind, [zero, *args, one] if len(args) == 1 else [*args, one][:3])


class _Lower(lowering.Lower):
    """Values go in and out as they are, nothing counts references, and only ranges are iterated over."""

    def setup_function(self, description: Any) -> None:
        self.builder = _define(self.module, description.qualname, description.argtypes)
        self.function = self.builder.function
        _set_result(self.function, self.context.get_value_type(description.restype))

    def extract_function_arguments(self) -> None:
        self.fnargs = self.function.args

    def pre_block(self, block: Any) -> None:
        pass

    def incref(self, kind: Any, value: ir.Value) -> None:
        pass

    decref = incref

    def storevar(self, value: ir.Value, name: str, argidx: int | None = None) -> None:
        if name in self._singly_assigned_vars:
            self._blk_local_varmap[name] = value
        else:
            self.builder.store(value, self.getvar(name))

    def alloca(self, name: str, kind: Any) -> ir.Value:
        return cell(self.builder, self.context.get_value_type(kind))

    def lower_binop(self, result: Any, expression: Any, symbol: Callable) -> ir.Value:
        signature = self.fndesc.calltypes[expression]
        operands = map(self._cast_var, (expression.lhs, expression.rhs), signature.args)
        value = self.context.get_function(_typing.resolve_value_type(expression.fn), signature)(
            self.builder, [*operands]
        )
        return self.context.cast(self.builder, value, signature.return_type, result)

    def lower_expr(self, result: Any, expression: Any) -> ir.Value:
        if expression.op not in ("static_getitem", "getiter", "iternext", "pair_first", "pair_second"):
            return super().lower_expr(result, expression)
        builder, value, kind = self.builder, self.loadvar(expression.value.name), self.typeof(expression.value.name)
        if expression.op == "static_getitem":
            if not isinstance(kind, types.BaseTuple) or not isinstance(expression.index, int):
                return super().lower_expr(result, expression)
            # The result may have been widened to the type of a variable that is assigned twice.
            item = builder.extract_value(value, expression.index % len(kind))
            return self.context.cast(builder, item, kind[expression.index], result)
        if expression.op.startswith("pair"):
            return builder.extract_value(value, int(expression.op == "pair_second"))
        counter, stop, step = (builder.extract_value(value, i) for i in range(3))
        if expression.op == "getiter":
            return _pack(builder, result, [cell(builder, counter.type, counter), stop, step])
        index = builder.load(counter)
        builder.store(builder.add(index, step, flags=["nsw"]), counter)
        below, above = (builder.icmp_signed(sign, index, stop) for sign in "<>")
        return _pack(
            builder, result, [index, builder.select(builder.icmp_signed(">", step, step.type(0)), below, above)]
        )


_typing = _Typing()
_target = _Target(_typing, "cpu")
_numbers = itertools.count()


class _Lowered(NamedTuple):
    """A function in LLVM's instructions: `sources` has its text and that of all it calls, by name."""

    name: str
    result: Any
    sources: dict[str, str]


def _define(module: ir.Module, name: str, kinds: Sequence) -> Builder:
    signature = ir.FunctionType(ir.VoidType(), [_target.get_value_type(kind) for kind in kinds])
    function = ir.Function(module, signature, f"{name}.{next(_numbers)}")
    function.attributes.add("alwaysinline")
    return Builder(function.append_basic_block())


def _set_result(function: ir.Function, result: ir.Type) -> None:
    function.ftype.return_type = function.return_value.type = result


def _call(builder: Builder, lowered: _Lowered, args: Sequence[ir.Value]) -> ir.Value:
    vars(builder.module).setdefault("sources", {}).update(lowered.sources)
    return call_llvm(builder, lowered.name, _target.get_value_type(lowered.result), *args)


@functools.cache
def _lowered(function: Callable, kinds: tuple) -> _Lowered:
    is_emitter = hasattr(function, "emit") and not hasattr(function, "is_helper")
    defined, result = (_lower_emitter if is_emitter else _lower_python)(function, kinds)
    return _Lowered(
        defined.name, result, {defined.name: str(defined.module), **vars(defined.module).get("sources", {})}
    )


def _lower_emitter(function: Any, kinds: tuple) -> tuple[ir.Function, Any]:
    builder = _define(ir.Module(), function.__name__, kinds)
    args = [_wrapped(builder, *pair) for pair in zip(kinds, builder.function.args, strict=True)]
    result, value = _unwrapped(builder, function.emit(builder, *args))
    _set_result(builder.function, value.type)
    builder.ret(value)
    return builder.function, result


def _lower_python(function: Callable, kinds: tuple) -> tuple[ir.Function, Any]:
    identity = bytecode.FunctionIdentity.from_function(function)
    code = interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity))
    if types.none in kinds:
        analysis.dead_branch_prune(code, kinds)
    for label, block in code.blocks.items():
        if (constant_indices := RewriteConstGetitems()).match(code, block, None, None):
            code.blocks[label] = constant_indices.apply()
    with targetconfig.ConfigStack().enter(compiler.Flags()):
        typemap, result, calls, _ = type_inference_stage(_typing, _target, code, kinds, None)
        describe = funcdesc.PythonFunctionDescriptor.from_specialized_function
        description = describe(code, typemap, result, calls, lambda name, *_, **__: name, False, False, ())
        lower = _Lower(_target, SimpleNamespace(create_ir_module=ir.Module), description, code)
        lower.lower_normal_function(description)
    return lower.function, result


def _wrapped(builder: Builder, kind: Any, value: ir.Value) -> Any:
    """A value as an emitter takes it."""
    if isinstance(kind, types.BaseTuple):
        return tuple(_wrapped(builder, item, builder.extract_value(value, i)) for i, item in enumerate(kind))
    if isinstance(kind, types.CPointer):
        return Address(builder, value, kind.stored if isinstance(kind, _NarrowPointer) else as_dtype(kind.dtype))
    if isinstance(kind, types.NumberClass):
        return as_dtype(kind.dtype).type
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, _Callee):
        return kind.function
    if isinstance(kind, _Vector | types.Integer):
        return (Lanes if isinstance(kind, _Vector) else Int)(builder, value)
    return None if kind == types.none else value


def _unwrapped(builder: Builder, item: Any) -> tuple[Any, ir.Value]:
    """The type and the value of what an emitter gives."""
    if isinstance(item, tuple):
        pairs = [_unwrapped(builder, each) for each in item]
        kind = types.BaseTuple.from_types([kind for kind, _ in pairs], type(item))
        return kind, _pack(builder, kind, [value for _, value in pairs])
    if isinstance(item, Address):
        return _NarrowPointer(item.dtype) if item.is_narrow else types.CPointer(from_dtype(item.dtype)), item.value
    if isinstance(item, Lanes):
        return _Vector(item.value.type), item.value
    if isinstance(item, Int):
        return types.boolean if item.value.type == BIT else types.int64, item.value
    if isinstance(item, int):
        return types.literal(item), INT64(item)
    if isinstance(item, ir.Value):
        return types.float32 if item.type == ir.FloatType() else types.float64, item
    return types.none if item is None else _Callee(item), _target.get_dummy_value()


def emit_call(builder: Builder, function: Callable, args: tuple) -> Any:
    """Emit a call of a Python function. The builder's module collects, as `sources`, the text that it must link in."""
    pairs = [_unwrapped(builder, arg) for arg in args]
    lowered = _lowered(function, tuple(kind for kind, _ in pairs))
    return _wrapped(builder, lowered.result, _call(builder, lowered, [value for _, value in pairs]))
