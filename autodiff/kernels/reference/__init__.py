"""The kernels' NumPy forms: what runs where no entry of the registry does, and what back ends are tested against."""

from autodiff.kernels.reference import (
    attention,
    convolution,
    dropout,
    joining,
    masking,
    matmul,
    normalization,
    pooling,
    recurrent,
    reductions,
    resampling,
    scans,
    softmax,
)  # fmt: skip
