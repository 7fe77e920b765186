"""The short routes of elementwise ops, which also take numbers, and choose between NumPy and a native loop."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from autodiff import dtypes, kernels
from autodiff.core import Node
from autodiff.kernels import Formula, tuning
from autodiff.kernels.quiet import quiet
from autodiff.ops.routes.short import generated, listed, pulling, replaying, unwrapping, wrapping

# The dtypes that short routes take, each with the types of the numbers that leave it as it is.
_NUMBERS_FOR = dict.fromkeys(dtypes.KERNEL_FLOATS, (float, int)) | {dtypes.int64: (int,), dtypes.bool: ()}


class Form:
    """An op on values of one dtype, all scalars or not, as plain functions. Each is traced on first use."""

    def __init__(self, op: Any, dtype: np.dtype, for_arrays: "Form | None" = None) -> None:
        self.op, self.dtype, self.type, self.one = op, dtype, dtype.type, dtype.type(1)
        self.scalars, self.for_arrays, self.numbers = for_arrays is not None, for_arrays or self, _NUMBERS_FOR[dtype]
        # A number as an array without axes, which NumPy takes faster than a scalar. 0 stays out, as it equals -0.
        self.constant = functools.lru_cache(maxsize=64)(functools.partial(np.array, dtype=dtype))
        self.pull_for = functools.cache(self._new_pull)
        self.pull, self.pull_large = self.pull_for(False, True), self.pull_for(True, True)
        # For small values.
        self.value: Callable = self._trace_value if dtype in dtypes.KERNEL_FLOATS else op.forward

    def _function(self, formula: Formula, is_large: bool) -> Callable:
        if is_large or (formula.is_long and not self.scalars):
            return functools.partial(kernels.evaluate, formula)
        return formula.specialised(self.dtype, self.scalars)

    def _trace_value(self, *values: Any) -> Any:
        op = self.op
        if op.cheaply and self.scalars:
            self.value = op.cheaply.specialised(self.dtype, True)
        else:
            self.value = op.function if op.atom and not op.cheaply else self._function(op.formula, False)
        return self.value(*values)

    def _new_pull(self, is_large: bool, may_broadcast: bool) -> Callable | None:
        op, count, formulas = self.op, len(self.op.inputs), self.op.rule_formulas

        def write() -> tuple[str, str]:
            pull.__globals__.update({f"rule{i}": self._function(formula, is_large) for i, formula in formulas.items()})
            # Only a broadcast is left to undo. A user's rule may leave `g` unread, and then gives any shape.
            fits = "True" if op.built_in and (self.scalars or count == 1 or not may_broadcast) else "d.shape == p.shape"
            return pulling(op, count, lambda i: "" if formulas[i].is_first else f"rule{i}", fits)

        pull: Any = generated(op.name, write, op=op) if op.pulls_by_rules else None
        return pull


class Computation(NamedTuple):
    """How an op's value is found, and the pull of its node."""

    forward: Callable
    pull: Callable | None
    # Whether it takes inputs without axes as NumPy's scalars.
    takes_scalars: bool = False


def computation_of(op: Any, values: list, out: Any, node: Node | None, is_mixed: bool) -> Computation:
    """What a short route has done to find `out` and its node from these promoted values, for values like them."""
    dtype, pull = values[-1].dtype, node.pull if node else None
    form = op.forms.get(dtype if out.ndim else dtype.type)
    forward = (not is_mixed and kernels.evaluator(op.formula, values, out.size)) or op.forward
    if form is None or any(x.dtype is not form.dtype for x in values[op.inputs[0] == "condition" :]):
        return Computation(forward, pull)
    is_large = out.size >= tuning.NATIVE_ELEMENTS
    if not is_large and out.ndim and quiet().run(form.value, *values) is values[0]:
        return Computation(op.forward, pull)
    if node and op.pulls_by_rules and all(parent is None or parent.shape == out.shape for parent in node.parents):
        pull = form.pull_for(is_large, False)
    return Computation(forward if is_large else form.value, pull, True)


_LEAD = """\
size = 0
if type(a{i}) is not ndarray:
    form = forms.get(type(a{i}))
elif a{i}.ndim:
    form = forms.get(a{i}.dtype)
    size = a{i}.size
else:
    form = forms.get(type(a{i} := a{i}[()]))
if form is None:
    return {leave}
"""
_OTHER = """\
    if type(a{i}) is ndarray and a{i}.dtype is {dtype}:
        if a{i}.ndim:
            form = form.for_arrays
            if a{i}.size * size >= tuning.NATIVE_ELEMENTS and a{i}.shape != a{lead}.shape:
                size = max(size, broadcast_size(a{i}.shape, a{lead}.shape))
            elif a{i}.size > size:
                size = a{i}.size
        else:
            a{i} = a{i}[()]
    elif type(a{i}) is not {dtype}.type:
        return {leave}
"""
_NUMBER = """\
elif type(x{i}) in form.numbers and (-1e18 < x{i} < 1e18 or abs(x{i}) == INFINITY):
    a{i} = form.constant(x{i}) if size and x{i} else form.one * x{i}
    p{i} = None
"""
_VALUE = """\
if size < tuning.NATIVE_ELEMENTS:
    try:
        out = quiet().run(form.value, {arrays})
    except (TypeError, ValueError):
        out = None
    if out is None or (out is a0 and not form.scalars):
        return {leave}
    pull = form.pull
else:
    out = op.forward({arrays})
    pull = form.pull_large if size < tuning.SUMMED_ELEMENTS else form.pull and op.pull_summing
out_dtype = form.dtype
"""


def _write_call(op: Any, lead: int, general: str) -> tuple[str, str]:
    """The method named `general`, where input `lead` is a tensor, and the others have its dtype or are numbers.

    It reads an array without axes as a scalar, which is ten times as fast.
    """
    count = len(op.inputs)
    inputs, arrays = listed("x", count), listed("a", count)
    leave = f"{general}({inputs})"
    body = f"if out is not None:\n    return op.store(out, route({inputs}))\n"
    body += replaying(inputs) + unwrapping(lead, leave) + f"else:\n    return otherwise({inputs})\n"
    body += f"if anywhere and mode.intercepting:\n    return {leave}\n" + _LEAD.format(i=lead, leave=leave)
    for i in (i for i in range(count) if i != lead):
        is_condition = op.inputs[i] == "condition"
        dtype = "BOOL" if is_condition else "form.dtype"
        body += unwrapping(i, leave) + _OTHER.format(i=i, lead=lead, leave=leave, dtype=dtype)
        body += _NUMBER.format(i=i) * (not is_condition) + f"else:\n    return {leave}\n"
    body += _VALUE.format(arrays=arrays, leave=leave)
    body += wrapping(op, count, is_inexact=str(op.result != "bool"), params="None", pull="pull") + "return result\n"
    parameters = f"{inputs}*, out=None"
    for old, new in (("x0", "input"), ("x1", "other"))[: count * (count <= 2)]:  # PyTorch's names
        parameters, body = (re.sub(rf"\b{old}\b", new, text) for text in (parameters, body))
    return parameters, body


def short_route(op: Any) -> Callable:
    """The op as a function of tensors and numbers. This also shortens `op.call`, for tensors that are promoted."""
    forms = op.forms

    def write(lead: int, general: str) -> tuple[str, str]:
        for dtype in (dtypes.KERNEL_FLOATS if op.result == "float" else _NUMBERS_FOR.keys()) - forms.keys():
            form = Form(op, dtype)
            forms.update({dtype: form, dtype.type: Form(op, dtype, form)})
        return _write_call(op, lead, general)

    names = {"op": op, "forms": forms, "call": op.call, "BOOL": dtypes.bool}
    names |= {"broadcast_size": kernels.broadcast_size, "INFINITY": math.inf}
    leads = range(op.inputs[0] == "condition", len(op.inputs))
    op.call = generated(op.name, functools.partial(write, leads[0], "call"), otherwise=op.call, **names)
    route: Callable = op.promote
    for lead in reversed(leads[:2]):
        route = generated(op.name, functools.partial(write, lead, "op.promote"), otherwise=route, **names)
    return route
