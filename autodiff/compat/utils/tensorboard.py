"""`autodiff.tensorboard`, at the path of `torch.utils.tensorboard`."""

from autodiff.tensorboard import FileWriter, SummaryWriter, summary, writer

__all__ = ["FileWriter", "SummaryWriter", "summary", "writer"]
__path__: list[str] = []  # PyTorch's is a package
