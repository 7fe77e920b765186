"""What scripts ask of `torch.amp`. tapegrad never lowers the precision by itself, so there is nothing to scale."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from autodiff.dtypes import DType


@contextlib.contextmanager
def autocast(
    device_type: str = "cpu", dtype: DType = None, enabled: bool = True, cache_enabled: bool | None = None
) -> Iterator[None]:
    """A context or a decorator that changes nothing: every op runs in the dtype of its inputs."""
    yield


class GradScaler:
    """PyTorch's scaler as it is on a machine with no GPU: disabled, so that losses and steps pass through."""

    def __init__(self, device: str = "cuda", *schedule: Any, enabled: bool = True, **options: Any) -> None:
        if enabled and str(device) == "cpu":
            raise NotImplementedError("GradScaler: tapegrad does not scale losses; pass enabled=False")

    def scale(self, outputs: Any) -> Any:
        """`outputs`, unchanged."""
        return outputs

    def unscale_(self, optimizer: Any) -> None:
        """Leave the gradients as they are."""

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step(...)`."""
        return optimizer.step(*args, **kwargs)

    def update(self, new_scale: Any = None) -> None:
        """Keep the scale at 1."""

    def get_scale(self) -> float:
        """1."""
        return 1.0

    def is_enabled(self) -> bool:
        """False."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """An empty dict."""
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Ignore a saved scale."""
