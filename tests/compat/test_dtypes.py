"""Dtypes and shapes under the alias."""

import copy
import pickle

import pytest

pytestmark = pytest.mark.aliased


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("float32", (True, False, True, 4)),
        ("bfloat16", (True, False, True, 2)),
        ("complex64", (False, True, True, 8)),
        ("int64", (False, False, True, 8)),
        ("uint16", (False, False, False, 2)),
        ("bool", (False, False, False, 1)),
        ("float8_e4m3fn", (True, False, True, 1)),
        ("complex32", (False, True, True, 4)),
    ],
)
def test_what_a_dtype_tells(name, facts):
    import torch

    dtype = getattr(torch, name)
    assert (dtype.is_floating_point, dtype.is_complex, dtype.is_signed, dtype.itemsize) == facts
    assert isinstance(dtype, torch.dtype) and str(dtype) == f"{dtype!r}" == f"torch.{name}"
    assert pickle.loads(pickle.dumps(dtype)) is copy.deepcopy(dtype) is dtype
    assert dtype not in (None, name, "auto", torch.float64)


def test_whatever_gives_a_dtype_gives_the_one_object():
    import torch

    x = torch.ones(2, dtype=torch.half)
    assert x.dtype is x.to(torch.long).to(x.dtype).dtype is torch.float16
    assert torch.get_default_dtype() is torch.promote_types(x.dtype, torch.float) is torch.float32
    assert torch.result_type(x, 1.0) is torch.HalfTensor.dtype is torch.half
    assert torch.get_autocast_dtype("cpu") is torch.bfloat16
    assert torch.cfloat.to_real() is torch.float32 and torch.double.to_complex() is torch.complex128
    assert torch.finfo(torch.float8_e4m3fn).max == 448 and torch.iinfo(torch.int8).min == -128
    assert repr(x) == "tensor([1., 1.], dtype=torch.float16)"


def test_shapes_are_sizes():
    import torch

    shape = torch.ones(2, 3, 4).shape
    for size in shape[1:], shape + (5,), (5,) + shape, shape * 2, pickle.loads(pickle.dumps(shape)):  # noqa: RUF005
        assert type(size) is torch.Size
    assert shape[1:].numel() == 12 and shape == (2, 3, 4) and not isinstance((2, 3), torch.Size)
    assert str(shape) == "torch.Size([2, 3, 4])"
    assert [type(n) for n in torch.Size(torch.tensor([2, 3]))] == [int, int]


def test_compile_takes_dtypes_and_sizes():
    import torch

    def function(x, dtype):
        return (x.to(dtype) + torch.ones(x.shape[1:], dtype=x.dtype)).view(x.shape[:1].numel(), -1)

    compiled, x = torch.compile(function, backend="eager"), torch.arange(6.0).view(2, 3)
    for dtype in (torch.float64, torch.float32, torch.float64):
        result = compiled(x, dtype)
        assert result.dtype is dtype and result.tolist() == (x + 1).tolist()


def test_calls_on_parameters_get_records():
    import torch

    from autodiff.ops.routes.listening import listen

    x, weight = torch.ones(2, 3), torch.nn.Parameter(torch.ones(2, 3))
    assert listen(torch.mul, (x, weight), {}, (x, weight))[1] is not None
