"""What a mask hides in attention stays hidden, whatever it holds."""

import numpy as np
import pytest

import autodiff as ad
import nn
import nn.functional as F
from autodiff.ops.neural.attention import attend
from nn.functional.attention import additive_mask

LENGTH, FIRST = 70, 40


def in_separate_ops(q, k, v, attn_mask=None, is_causal=False):
    mask = None if attn_mask is None else additive_mask(attn_mask, q.dtype, "test")
    return attend(q, k, v, mask, q.shape[-1] ** -0.5, is_causal)[0]


def mapped(*inputs, **options):
    return ad.vmap(lambda *one: F.scaled_dot_product_attention(*one, **options))(*inputs)


def compiled(*inputs, **options):
    return ad.compile(in_separate_ops, fullgraph=True)(*inputs, **options)


def results(attention, arrays, g, device, **options):
    inputs = [ad.tensor(x, device=device, requires_grad=True) for x in arrays]
    y = attention(*inputs, **options)
    return [x.numpy(force=True) for x in (y, *ad.autograd.grad(y, inputs, ad.tensor(g, device=device)))]


@pytest.mark.parametrize("attention", [F.scaled_dot_product_attention, in_separate_ops, mapped, compiled])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("hiding", ["padding", "blocks", "causal"])
def test_hidden_values_change_nothing(rng, device, attention, bad, hiding):
    q, k, v, g = rng.standard_normal((4, 2, LENGTH, 8), np.float32)
    early = ad.arange(LENGTH, device=device) < FIRST
    options = {"padding": {"attn_mask": early}, "blocks": {"attn_mask": early == early[:, None]}}.get(hiding)
    seen = [x[:, :FIRST].astype(np.float64) for x in (q, k, v, g)]
    if hiding == "padding":
        seen[0], seen[3] = q.astype(np.float64), g.astype(np.float64)
    want = results(in_plain_ops, seen[:3], seen[3], "cpu", is_causal=hiding == "causal")
    for x in (q, k, v, g) if hiding == "blocks" else (k, v):
        x[:, FIRST:] = bad
    got = results(attention, (q, k, v), g, device, **options or {"is_causal": True})
    # Under causality, the later queries do see the bad values, and the early keys too.
    for ours, right in zip(got, want[: 2 if hiding == "causal" else 4], strict=False):
        np.testing.assert_allclose(ours[:, : right.shape[1]], right, atol=1e-5)
    if hiding == "padding":
        assert not got[2][:, FIRST:].any() and not got[3][:, FIRST:].any()
    elif np.isnan(bad):
        assert np.isnan(got[0][:, FIRST:]).all()


def in_plain_ops(q, k, v, is_causal):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return (scores + ad.full_like(scores, -np.inf).triu(1) if is_causal else scores).softmax(-1) @ v


@pytest.mark.parametrize("dtype", [ad.float16, ad.float32])
@pytest.mark.parametrize("need_weights", [False, True])
def test_padding_may_be_nan_under_dropout(dtype, need_weights):
    layer, query = nn.MultiheadAttention(8, 2, dropout=0.5).to(dtype), ad.randn(3, 8).to(dtype)
    memory, padding = ad.randn(6, 8).to(dtype), ad.arange(6) >= 4
    outputs = []
    for filling in 0, np.nan:
        memory[4:] = filling
        ad.manual_seed(0)
        outputs.append(layer(query, memory, memory, padding, need_weights)[0].numpy())
    np.testing.assert_allclose(*outputs, atol=1e-6, equal_nan=False)
