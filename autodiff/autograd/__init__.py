"""PyTorch's `torch.autograd`: gradients from the tape, custom functions, and checks."""

from autodiff.autograd.engine import RemovableHandle, backward, grad, register_backward_hook
from autodiff.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled

# isort: split
from autodiff.autograd import forward_ad, functional, graph
from autodiff.autograd.checks import gradcheck, gradgradcheck
from autodiff.autograd.function import Function
