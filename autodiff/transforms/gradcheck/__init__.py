"""Checking derivatives against central differences."""

from autodiff.transforms.gradcheck.checking import gradcheck
from autodiff.transforms.gradcheck.verdicts import GradcheckError

__all__ = ["GradcheckError", "gradcheck"]
