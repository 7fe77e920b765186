"""Checking derivatives against central differences."""

from autodiff.autograd.finite_differences.checking import gradcheck
from autodiff.autograd.finite_differences.verdicts import GradcheckError

__all__ = ["GradcheckError", "gradcheck"]
