"""What PyTorch keeps under `torch.utils`, loaded as `autodiff.utils`. Each module loads on first access."""

from autodiff.lazy import lazy_names

__getattr__, __dir__ = lazy_names(
    globals(), {name: f"{__name__}.{name}" for name in ("_pytree", "checkpoint", "data", "model_zoo", "tensorboard")}
)
