"""The registry: for each kernel's name, the function that serves each device and dtype, and else its NumPy form."""

import functools
import importlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from autodiff.dtypes import FALLBACK, KERNEL_FLOATS, NARROW_FLOATS
from autodiff.kernels import tuning
from autodiff.kernels.arrays import ON_HOST, no_gpu_form
from autodiff.kernels.cores import undisturbed
from autodiff.kernels.quiet import quiet

REGISTRY: dict[str, "Kernel"] = {}
# While a profiler runs, the last of these is called with the native functions of each plan that runs.
launch_listeners: list[Callable[[list], None]] = []
_THRESHOLDS = vars(tuning)


@functools.cache
def load(module: str) -> Any:
    """A module under `kernels`, such as "cpu.gemm.matmul". A back end's first one imports LLVM or CuPy."""
    with undisturbed():
        return importlib.import_module(f"{__package__}.{module}")


@dataclass
class Entry:
    """The function in `module` that has the kernel's name serves these `dtypes`, on the device that `module` is of.

    least: a name in `tuning`. NumPy arrays with fewer elements than that go to the NumPy form.
    when: a further condition, of the call's arguments. It may read only their layouts and the options.
    """

    module: str
    dtypes: Collection[np.dtype] = KERNEL_FLOATS
    least: str | None = None
    when: Callable[..., object] | None = None
    # Once loaded: the function, and if it is one of the CPU's planners, what makes the calls that it has plans for.
    function: Any = field(default=None, init=False)
    run: Callable[[tuple, dict], Any] | None = field(default=None, init=False)


class Kernel:
    """A job on arrays. Making one registers it.

    Its NumPy form is the function of this name in the module `reference`, if there is one, and serves on any device
    where no entry does. The operand at `lead`, or the last if that is None, gives the dtype and the size.

    A call on 16-bit floats that no entry takes is made again on float32 copies, and its results are rounded once.
    like: for each of the first results, the operand whose dtype it then takes. Further ones, such as statistics, stay
        in float32. By default, all take the lead's.
    writes: how many of the first operands it overwrites.
    widens: False if it only moves values, so that widening would gain nothing.
    """

    def __init__(
        self,
        name: str,
        reference: str | None,
        *entries: Entry,
        lead: int = 0,
        like: tuple[int, ...] | None = None,
        writes: int = 0,
        widens: bool = True,
    ) -> None:
        if REGISTRY.setdefault(name, self) is not self:
            raise ValueError(f"two kernels are named {name}")
        self.name, self.lead, self.like, self.writes = name, lead, like, writes
        self._widens = NARROW_FLOATS if widens else frozenset()
        self.numpy: Any = reference and getattr(load(reference), name)
        self.entries: dict[str, dict[np.dtype, Entry]] = {"cpu": {}}
        for entry in map(replace, entries):
            self.entries.setdefault(entry.module.partition(".")[0], {}).update(dict.fromkeys(entry.dtypes, entry))
        self._on_cpu = self.entries["cpu"]
        # For ops that have another way than the NumPy form: the dtypes that the CPU serves natively, if only widened.
        self.dtypes = {*self._on_cpu, *(dtype for dtype in self._widens if FALLBACK[dtype] in self._on_cpu)}

    def call(self, *arrays: Any, **options: Any) -> Any:
        """Run it. Arrays, of which some may be None, come by position, and all else by keyword."""
        # This is one function, and looks up plans itself, since a further Python call would show in small ops.
        if (x := arrays[self.lead]) is None:
            x = arrays[-1]
        if type(x) in ON_HOST:
            entry = self._on_cpu.get(x.dtype)
            if entry is None or (entry.least and x.size < _THRESHOLDS[entry.least]):
                if x.dtype in self._widens:
                    return self._call_widened(x.dtype, arrays, options)
                if self.numpy:
                    return quiet().run(self.numpy, *arrays, **options)
            elif (
                (run := entry.run)
                and (entry.when is None or entry.when(*arrays, **options))
                and (result := run(arrays, options)) is not NotImplemented
            ):
                return result
        device = "cpu"
        for array in () if ON_HOST.issuperset(map(type, arrays)) else arrays:
            if (device := getattr(array, "device", "cpu")) != "cpu":
                break
        if device == "meta":
            return load("meta.runtime").call(self, arrays, options)
        entry = self.entries.get(device, {}).get(x.dtype)
        if entry is not None and (entry.when is None or entry.when(*arrays, **options)):
            if entry.function is None:
                entry.function = getattr(load(entry.module), self.name)
            result = entry.function(*arrays, **options)
            entry.run = entry.function.memory.run if hasattr(entry.function, "memory") else None
            return result
        if x.dtype in self._widens:
            return self._call_widened(x.dtype, arrays, options)
        if self.numpy:
            return quiet().run(self.numpy, *arrays, **options)
        raise TypeError(f"{self.name} has no kernel for {x.dtype}") if device == "cpu" else no_gpu_form(self.name)

    def _call_widened(self, dtype: np.dtype, arrays: tuple, options: dict) -> Any:
        dtypes = dtype if self.like is None else [getattr(arrays[i], "dtype", None) for i in self.like]
        function = functools.partial(self.call, **options)
        return load("portable.widening").run_widened(function, arrays, dtypes, self.writes)
