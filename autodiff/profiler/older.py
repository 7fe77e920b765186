"""PyTorch's older spelling of the profiler, `autograd.profiler`."""

from typing import Any

from autodiff.profiler import profiler
from autodiff.profiler.events import EventList, FunctionEvent
from autodiff.profiler.timeline import record_function, running

__all__ = ["EventList", "FunctionEvent", "emit_itt", "emit_nvtx", "profile", "record_function"]


class profile(profiler.profile):
    """`profiler.profile` without a schedule, which prints as its table. It records nothing unless `enabled`."""

    def __init__(
        self,
        enabled: bool = True,
        *,
        use_cpu: Any = True,
        use_device: Any = None,
        use_kineto: Any = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.enabled = enabled

    def __enter__(self) -> Any:
        return super().__enter__() if self.enabled else None

    @property
    def function_events(self) -> EventList:
        """Each op and labelled block."""
        return self.events()

    @property
    def self_cpu_time_total(self) -> float:
        """The microseconds that the events cover."""
        return self.events().self_cpu_time_total

    def table(self, *args: Any, **options: Any) -> str:
        """See `EventList.table`."""
        return self.events().table(*args, **options)

    def total_average(self) -> FunctionEvent:
        """The sum of all events."""
        return self.events().total_average()

    __str__ = table


def emit_nvtx(enabled: bool = True, record_shapes: bool = False) -> profile:
    """A block that does nothing, unless `enabled`, which raises: there are no marks for outside profilers."""
    if enabled:
        raise NotImplementedError("tapegrad emits no marks for Nsight or VTune: use profiler.profile")
    return profile(enabled=False)


emit_itt = emit_nvtx


def is_enabled() -> bool:
    """Whether a profile is recording."""
    return bool(running)
