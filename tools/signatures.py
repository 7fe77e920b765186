"""The ways to call a public function or method, given how it was declared."""

import collections.abc
import inspect
import re
import typing
from collections.abc import Callable, Iterator
from inspect import Parameter, Signature
from typing import Any, Literal

import autodiff as ad
from autodiff.core.tensor import Operand, Tensor
from autodiff.ops import declare

ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
BINARY = {f"__{form}{name}__" for name in ARITHMETIC.split() for form in ("", "r", "i")}
BINARY |= {"__lt__", "__le__", "__gt__", "__ge__"}
EQUALITIES = {"__eq__", "__ne__"}
UNARY = {"__neg__", "__pos__", "__abs__", "__invert__"}

POSITIONAL, KEYWORD, EMPTY = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY, Parameter.empty
# The code that every function made by `declare.function` shares.
OP_WRAPPER = declare.function(lambda: None).__code__
PAIR = tuple[Tensor, Tensor]
VALUES_INDICES = inspect.signature(ad.sort, eval_str=True).return_annotation


def flagged(flag: str, otherwise: Any) -> list[tuple[dict[str, Any], Any]]:
    """The cases of an op that gives a tensor unless `flag` is set."""
    return [({flag: Literal[False]}, Tensor), ({flag: Literal[True]}, otherwise), ({flag: bool}, Any)]


# Results that depend on the arguments, by a pattern of names. A case narrows some parameters, and gives the result.
OVERLOADS = {
    "max|min": [({"dim": int}, VALUES_INDICES), ({"dim": Operand | None}, Tensor)],
    "(nan)?median": [({"dim": None}, Tensor), ({"dim": int}, VALUES_INDICES)],
    "size": [({"dim": None}, ad.Size), ({"dim": int}, int)],
    "stride": [({"dim": None}, tuple[int, ...]), ({"dim": int}, int)],
    "type": [({"dtype": None}, str), ({"dtype": object}, Tensor)],
    "where": [({"input": Operand, "other": Operand}, Tensor), ({"input": None, "other": None}, tuple[Tensor, ...])],
    r"atleast_\dd": [({"tensors": Operand}, Tensor), ({}, tuple[Tensor, ...])],
    "nonzero": flagged("as_tuple", tuple[Tensor, ...]),
    r"(adaptive_)?max_pool\dd": flagged("return_indices", PAIR),
    "unique(_consecutive)?": [
        ({"return_inverse": Literal[False], "return_counts": Literal[False]}, Tensor),
        ({}, tuple[Tensor, ...]),
    ],
}


def with_parameters(signature: Signature, added: list[Parameter]) -> Signature:
    new = [parameter for parameter in added if parameter.name not in signature.parameters]
    return signature.replace(parameters=sorted([*signature.parameters.values(), *new], key=lambda each: each.kind))


def signature_of(function: Callable, siblings: Any, name: str) -> Signature:
    """The signature that `function` answers to. `siblings` is the class or module that has it under `name`."""
    signature = inspect.signature(function, eval_str=True)
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    passes_on = kinds[-2:] == [Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD] and len(kinds) <= 3
    if passes_on and name.endswith("_") and (plain := getattr(siblings, name[:-1], None)):  # an in-place form
        parameters = signature_of(plain, siblings, name[:-1]).parameters.values()
        kept = [parameter for parameter in parameters if parameter.name not in ("out", "inplace")]
        return Signature(kept, return_annotation=Tensor)

    if kinds[-1:] == [Parameter.VAR_KEYWORD]:
        signature = unpacked(signature)
    wrappers = [function]
    while hasattr(wrappers[-1], "__wrapped__"):
        wrappers.append(wrappers[-1].__wrapped__)
    for wrapper in reversed(wrappers[:-1]):
        if hasattr(wrapper, "op") and "generate" in wrapper.__globals__:  # a short route, which has not run yet
            wrapper.__globals__["generate"]()
        own = inspect.signature(wrapper, follow_wrapped=False).parameters.values()
        if wrapper.__code__ is OP_WRAPPER:
            signature = as_op(signature)
        elif hasattr(wrapper, "op") and wrapper.op.elementwise:
            # The wrapped function is a formula, whose names hold only where the wrapper has none of its own.
            named = [each for each in own if each.kind is POSITIONAL]
            inputs = named or [each.replace(kind=each.POSITIONAL_ONLY) for each in signature.parameters.values()]
            signature = Signature([each.replace(annotation=Operand) for each in inputs], return_annotation=Tensor)
        options = [each for each in own if each.kind is KEYWORD]
        options = [each.replace(annotation=Tensor | None) if each.name == "out" else each for each in options]
        signature = with_parameters(signature, options)
    return signature


def unpacked(signature: Signature) -> Signature:
    """`**options: Unpack[Options]` as the keywords themselves, which every editor can complete."""
    *named, options = signature.parameters.values()
    if typing.get_origin(options.annotation) is not typing.Unpack:
        return signature
    hints = typing.get_type_hints(typing.get_args(options.annotation)[0])
    keywords = [Parameter(name, KEYWORD, default=..., annotation=kind) for name, kind in hints.items()]
    return with_parameters(signature.replace(parameters=named), keywords)


def as_op(signature: Signature) -> Signature:
    """What `declare.function` makes of a signature, apart from spellings: any array as the input, and `out`."""
    first, *rest = signature.parameters.values()
    if first.name in declare._INPUTS:
        signature = signature.replace(parameters=[first.replace(annotation=Operand), *rest])
    result = signature.return_annotation
    if result in (bool, int):
        return signature
    out = Tensor if result is Tensor else Tensor | collections.abc.Sequence[Tensor]
    return with_parameters(signature, [Parameter("out", KEYWORD, default=None, annotation=out | None)])


def cases_of(function: Callable, name: str) -> list[tuple[dict[str, Any], Any]]:
    """The entry in `OVERLOADS` of a function whose own annotation cannot tell its result."""
    if function.__annotations__.get("return") is not Any:
        return []
    return next((cases for pattern, cases in OVERLOADS.items() if re.fullmatch(pattern, name)), [])


def narrowed(signature: Signature, narrower: dict[str, Any], result: Any) -> Signature:
    """One case of a signature. A parameter whose default lies outside the case becomes required."""
    parameters: list[Parameter] = []
    for parameter in signature.parameters.values():
        if parameter.name in narrower and parameter.kind is parameter.VAR_POSITIONAL:  # the case of just one
            parameter = parameter.replace(kind=parameter.POSITIONAL_ONLY)
        elif parameter.name in narrower:
            kind = narrower[parameter.name]
            members = typing.get_args(kind) or [kind]
            has_default = parameter.default in members or type(parameter.default) in members
            parameter = parameter.replace(annotation=kind, default=parameter.default if has_default else EMPTY)
        parameters.append(parameter)
    return Signature(in_order(parameters), return_annotation=result)


def in_order(parameters: list[Parameter]) -> list[Parameter]:
    """A required parameter that follows an optional one is keyword-only, as is all after a keyword-only one."""
    ordered: list[Parameter] = []
    for parameter in parameters:
        last = ordered[-1] if ordered else parameter
        follows = last.kind is KEYWORD or (parameter.default is EMPTY and last.default is not EMPTY)
        ordered.append(parameter.replace(kind=KEYWORD) if follows and parameter.kind is POSITIONAL else parameter)
    return ordered


def with_other_keywords(signature: Signature) -> Iterator[Signature]:
    """Second spellings, such as `axis`, as further keywords; or as an overload where the parameter is required."""
    synonyms = {other: name for name, others in declare._SYNONYMS.items() for other in others}
    spellings = declare._NUMPY_KEYWORDS | synonyms | {"input": "A"}
    twins = [
        (name, signature.parameters[name].replace(name=other, kind=KEYWORD))
        for other, name in spellings.items()
        if name in signature.parameters and other not in signature.parameters
    ]
    signature = with_parameters(signature, [twin for _, twin in twins if twin.default is not EMPTY])
    yield signature
    for name, twin in twins:
        if twin.default is EMPTY:
            renamed = [twin if each.name == name else each for each in signature.parameters.values()]
            yield signature.replace(parameters=in_order(renamed))


def overloads(function: Callable, siblings: Any, name: str) -> list[Signature]:
    """Each way to call `function`."""
    this, other = Parameter("self", Parameter.POSITIONAL_ONLY), Parameter("other", Parameter.POSITIONAL_ONLY)
    if name in UNARY:
        return [Signature([this], return_annotation=Tensor)]
    if name in {*BINARY, *EQUALITIES, "__divmod__"}:
        operand = other.replace(annotation=object if name in EQUALITIES else Operand)
        return [Signature([this, operand], return_annotation=PAIR if name == "__divmod__" else Tensor)]

    signature = signature_of(function, siblings, name)
    if siblings is Tensor:
        first, *rest = signature.parameters.values()
        # The function form is the one that takes `out`.
        rest = [each for each in rest if each.name != "out"]
        signature = signature.replace(parameters=[first.replace(name="self", annotation=EMPTY), *rest])
    signatures = [narrowed(signature, *case) for case in cases_of(function, name)] or [signature]
    if function.__code__ is OP_WRAPPER:
        return [form for signature in signatures for form in with_other_keywords(signature)]
    return signatures
