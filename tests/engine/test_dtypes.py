"""Which dtype a result has, and the names for dtypes, devices and factories."""

import itertools
import operator
import pickle
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import autodiff as ad
from autodiff import dtypes
from autodiff.autograd.finite_differences.checking import double_precision

NAMES = ["bool", "uint8", "int8", "int32", "int64", "bfloat16", "float16", "float32", "float64"]
NAMES += ["complex64", "complex128"]


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def operands(lib):
    return [*(lib.ones(shape, dtype=getattr(lib, name)) for name in NAMES for shape in [(2,), ()]), True, 2, 2.5, 2j]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("apply", [operator.mul, operator.truediv])
def test_promotion_matches_pytorch(apply, torch):
    pairs = (itertools.product(operands(lib), repeat=2) for lib in (ad, torch))
    for ours, theirs in zip(*pairs, strict=True):
        if any(map(ad.is_tensor, ours)) and torch.result_type(*theirs) != torch.complex32:
            assert name_of(ad.result_type(*ours)) == name_of(torch.result_type(*theirs)), theirs
            assert name_of(apply(*ours).dtype) == name_of(apply(*theirs).dtype), theirs


UNARY = """abs neg sign square sqrt rsqrt exp erf erfc erfinv lgamma digamma i0 sinc logit tan atan sinh log2 floor ceil
trunc round angle deg2rad isnan isinf isfinite signbit logical_not nan_to_num sum nansum prod max min median argmax
count_nonzero argsort unique diff msort"""


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_keep_pytorchs_dtypes(name, torch):
    for dtype in ["uint8", "int32", "int64", "float16", "float32", "float64"]:
        ours, theirs = (getattr(lib.tensor([1, 0, 3], dtype=getattr(lib, dtype)), name)() for lib in (ad, torch))
        assert name_of(ours.dtype) == name_of(theirs.dtype), dtype
        tolerance = 8 * ad.finfo(ad.float16 if dtype == "float16" else ad.float32).eps
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, atol=tolerance)


def test_numpy_scalars_do_not_widen():
    x, root = ad.ones(3), np.sqrt(2)
    results = [x / root, root * x, x**root, x % root, x.clamp(max=root), x.lerp(x, root), x.add(x, alpha=root)]
    assert {y.dtype for y in [*results, x.norm(root), x.quantile(root / 2), x.var(correction=root)]} == {ad.float32}


def test_half_precision_reductions_do_not_overflow():
    x = ad.tensor([300, -300] * 200, dtype=ad.float16)
    assert [y.item() for y in (x.abs().mean(), x.norm(), x.std(correction=0))] == [300, 6000, 300]


@pytest.mark.parametrize("name", ["mean", "nanmean", "var", "std", "var_mean", "std_mean", "logsumexp", "norm"])
def test_narrow_floats_accumulate_in_their_fallback_and_round_once(name):
    x = ad.tensor(np.tile([1, 1.25], 50_000), dtype=ad.float16)
    found, exact = (getattr(ad, name)(y) for y in (x, x.double()))
    for ours, wanted in zip(*(y if isinstance(y, tuple) else [y] for y in (found, exact)), strict=True):
        assert ours.dtype == ad.float16 and ours.item() == wanted.half().item()


def test_a_reduction_in_a_given_dtype():
    x = ad.full((400,), 300.0)
    for y, dtype in itertools.product([x, x.half()], [ad.float16, ad.float32]):
        results = y.mean(dtype=dtype), ad.linalg.vector_norm(y, dtype=dtype)
        assert [(z.item(), z.dtype) for z in results] == [(300, dtype), (6000, dtype)]


def test_limits_are_python_numbers(torch):
    for name in ["float16", "float32", "float64"]:
        for field in ["bits", "eps", "max", "min", "tiny"]:
            ours, theirs = (getattr(lib.finfo(getattr(lib, name)), field) for lib in (ad, torch))
            assert ours == theirs and type(ours) is type(theirs)
    assert ad.iinfo(ad.int8).min == -128


FACTORIES = [
    lambda lib: lib.linspace(-1, 2, 7),
    lambda lib: lib.linspace(lib.tensor(3.0), 5, 1),
    lambda lib: lib.linspace(0, 10, 4, dtype=lib.int64),
    lambda lib: lib.linspace(0, 1j, 3),
    lambda lib: lib.logspace(-1, 2, 4, base=2),
    lambda lib: lib.ones(1, dtype=lib.int32).new_full((2, 1), 7),
    lambda lib: lib.ones(1).double().new_tensor([0.1, 2]),
    lambda lib: lib.ones(1).new_zeros(2, 3, dtype=lib.bool),
    lambda lib: lib.ones(1).long().new([1, 2]),
    lambda lib: lib.LongTensor([[1, 2**60]]),
    lambda lib: lib.FloatTensor(np.arange(3)),
    lambda lib: lib.DoubleTensor(2, 3).zero_(),
    lambda lib: lib.tensor([1.5]).type(lib.IntTensor),
    lambda lib: lib.tensor([1.5]).type("torch.DoubleTensor").type(lib.float32).byte(),
    lambda lib: lib.zeros(1, 2, 2, 2).to(memory_format=lib.channels_last),
]


@pytest.mark.parametrize("make", FACTORIES)
def test_factories_match_pytorch(make, torch):
    ours, theirs = make(ad), make(torch)
    assert ours.type() == theirs.type() and ours.shape == ad.Size(theirs.shape)
    np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-6)


def test_tensor_types_answer_isinstance():
    x = ad.LongTensor([1])
    assert isinstance(x, ad.LongTensor) and not isinstance(x, ad.FloatTensor)
    assert isinstance(x.dtype, ad.dtype) and isinstance(x.shape, ad.Size)


def test_without_a_gpu_asking_for_one_raises():
    if ad.cuda.is_available():
        pytest.skip("there is a GPU")
    assert not ad.cuda.is_available() and ad.cuda.device_count() == 0 and not ad.ones(1).is_cuda
    with pytest.raises(RuntimeError, match="cuda is not available"):
        ad.ones(1).cuda()
    with pytest.raises(RuntimeError, match=r"tapegrad\[cuda\]|finds no GPU"):
        ad.nn.Linear(1, 1, device="cuda")
    assert (ad.ones(1).to("cpu") + 1).tolist() == [2]


def test_dlpack_shares_memory_both_ways(torch):
    ours, weight = ad.zeros(2, 3), ad.ones(3, requires_grad=True)
    theirs = torch.from_dlpack(ours.T)
    total = (ours * weight).sum()
    theirs[1] = 4
    total.backward()
    assert ours[:, 1].tolist() == [4, 4] and weight.grad.tolist() == [0, 0, 0]
    ad.from_dlpack(theirs).add_(1)
    assert np.from_dlpack(ours).tolist() == [[1, 5, 1]] * 2
    with pytest.raises(BufferError, match="detach"):
        np.from_dlpack(weight)


def test_print_options():
    x = ad.tensor([1 / 3, 2])
    try:
        ad.set_printoptions(precision=2, sci_mode=True)
        assert repr(x) == "tensor([3.33e-01, 2.00e+00])"
        ad.set_printoptions(threshold=3, edgeitems=1)
        assert repr(ad.arange(5)) == "tensor([0, ..., 4])"
    finally:
        ad.set_printoptions(profile="default")
    assert repr(x) == "tensor([0.3333, 2.    ])"


@pytest.mark.parametrize("order", "<>")
def test_the_table_agrees_with_numpy_on_its_own_dtypes(order):
    sets = {"b": "BOOLEAN", "i": "SIGNED_INTEGER", "iu": "INTEGER", "f": "FLOATING", "c": "COMPLEX", "biu": "EXACT"}
    sets |= {"fc": "INEXACT", "biuf": "REAL", "biufc": "NUMERIC"}
    for code, (kinds, name) in itertools.product([*np.typecodes["All"], "f4,f4"], sets.items()):
        dtype = np.dtype(code).newbyteorder(order)
        assert (dtype in getattr(dtypes, name)) == (dtype.kind in kinds), (dtype, name)
    for dtype in dtypes.INEXACT:
        assert np.can_cast(dtype, dtypes.FALLBACK[dtype]) and np.can_cast(dtype, dtypes.ACCUMULATOR[dtype])


def test_only_the_table_knows_the_kinds_of_dtypes():
    """NumPy's kind for bfloat16 is "V", so a test of it would take that float for no number."""
    asks_numpy = re.compile(r"""dtype\.(kind|char)\b|\.kind (==|!=|in|not in) "[biufc]+"|issubdtype|isdtype""")
    root = Path(ad.__file__).parents[1]
    files = [path for package in ("autodiff", "nn", "optim") for path in (root / package).rglob("*.py")]
    assert len(files) > 100
    assert not [path for path in files if asks_numpy.search(path.read_text("utf-8"))]


def test_double_precision_holds_for_one_thread_and_one_block():
    seen = []
    with double_precision():
        with double_precision():
            other = threading.Thread(target=lambda: seen.append(ad.get_default_dtype()))
            other.start()
            other.join()
        seen.append(ad.zeros(1, dtype=ad.float16).dtype)
    assert [*seen, ad.get_default_dtype()] == [ad.float32, ad.float64, ad.float32]


@pytest.mark.parametrize("code", ["?", "q", "f"])
def test_a_tensor_holds_the_one_object_of_its_dtype(code, tmp_path):
    array = pickle.loads(pickle.dumps(np.ones(2, code)))
    ad.serialization.save_pytorch(ad.tensor(array), tmp_path / "x.pt")
    made = [ad.tensor(array), ad.from_numpy(array), pickle.loads(pickle.dumps(ad.tensor(array)))]
    for x in (*made, ad.load(tmp_path / "x.pt"), ad.ones(2, dtype=array.dtype)):
        assert x.dtype is getattr(ad, array.dtype.name)
        assert ad.zeros(2).masked_fill(x.bool(), 3).tolist() == [3, 3]
