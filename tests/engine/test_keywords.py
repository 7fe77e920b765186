"""Ops take PyTorch's keywords, and any array or list where they take a tensor."""

import numpy as np
import pytest

import autodiff as ad

VALUES = [[4.0, 1.0, 0.5, 0.0], [1.0, 3.0, 0.0, 1.0], [0.5, 0.0, 2.0, 0.0], [0.0, 1.0, 0.0, 5.0]]
CALLS = """
lib.split(tensor=x, split_size_or_sections=3)
x.split(split_size=3, dim=1)
lib.tensor_split(x, sections=3)
x.tensor_split(indices=[1, 3])
x.hsplit(sections=2)
lib.vsplit(x, indices=[1])
x.view(size=(2, 8))
x[0].expand(size=(2, 4))
x.cpu(memory_format=lib.contiguous_format)
lib.det(input=x)
lib.inverse(input=x)
lib.linalg.inv(A=x)
lib.linalg.vector_norm(x=x, ord=1, axis=0)
lib.linalg.vector_norm(x, dim=0, out=lib.zeros(4))
lib.norm(input=x, p="nuc")
lib.svd(x[:3], compute_uv=False)
lib.where(x > 1, x, -x, out=lib.zeros(4, 4))
lib.fft.rfftfreq(6, out=lib.zeros(4))
lib.index_fill(input=x, dim=1, index=lib.tensor([0]), value=7)
lib.randint(low=3, high=4, size=(2,))
lib.randint(1, size=(2,))
x.new_full(size=(2,), fill_value=3)
x.uniform_(to=0)
"""


@pytest.mark.parametrize("call", CALLS.strip().splitlines())
def test_keywords_mean_what_they_do_in_pytorch(call, torch):
    results = (eval(call, {"lib": lib, "x": lib.tensor(VALUES)}) for lib in (ad, torch))
    for ours, theirs in zip(*(y if isinstance(y, tuple) else [y] for y in results), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-6, strict=True)


def test_a_scaled_list_is_not_repeated():
    x = ad.ones(2)
    assert x.add([1, 2], alpha=2).tolist() == [3, 5]
    assert x.sub([1], alpha=2).tolist() == [-1, -1]
    assert x.index_add(0, [1], [3.0], alpha=2).tolist() == [1, 7]
    assert x.logaddexp2([1, 1]).tolist() == pytest.approx([2, 2])
    assert x.double().add(0.1, alpha=3).tolist() == [1 + 0.1 * 3] * 2


def test_out_must_be_a_tensor():
    with pytest.raises(TypeError, match="sum: out must be a tensor, not a ndarray"):
        ad.sum(ad.ones(2, 2), 0, out=np.zeros(2))


def test_from_dlpack_copies_on_request():
    array = np.zeros(2)
    shared, copied = ad.from_dlpack(array, device="cpu", copy=False), ad.from_dlpack(array, copy=True)
    array[0] = 1
    assert (shared.tolist(), copied.tolist()) == ([1, 0], [0, 0])


MISTAKES = """
x @ x[:3]
x + x[0, :3]
x.view(5)
x.expand(2, 2)
x.item()
bool(x)
lib.cat([x, x[:, :1]])
lib.stack([x, x[1:]])
x.long().add_(0.5)
x.topk(5)
lib.nn.functional.linear(x, x[:, :3])
lib.nn.functional.conv1d(x[None], x[:, :3, None])
"""


@pytest.mark.parametrize("call", MISTAKES.strip().splitlines())
def test_a_handler_written_for_pytorch_catches_mistakes(call, torch):
    for lib in (ad, torch):
        with pytest.raises(RuntimeError):
            eval(call, {"lib": lib, "x": lib.tensor(VALUES)})
