import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F
from tests.twins import assert_same_results, built_twice, twins

pytestmark = pytest.mark.filterwarnings("ignore:.*(enable_nested_tensor|mismatched).*")


def sequences(rng, batch, batch_first, *shapes):
    return [rng.standard_normal((*batch, n, width) if batch_first else (n, *batch, width)) for n, width in shapes]


def hidden(rng, *shape):
    """A boolean mask that never hides the first key."""
    return (rng.random(shape) < 0.4) & (np.arange(shape[-1]) > 0)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("masks", ["none", "boolean", "per head", "causal"])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 3, "vdim": 5}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_multihead_attention_matches_pytorch(torch, rng, batch, masks, need_weights, options):
    given = {
        "none": {},
        "boolean": {"attn_mask": hidden(rng, 4, 5), "key_padding_mask": hidden(rng, *batch, 5)},
        "per head": {"attn_mask": rng.standard_normal((6 if batch else 3, 4, 5))},
        "causal": {"attn_mask": ~np.tri(4, 5, dtype=bool)},
    }[masks]

    def call(lib, layer, *inputs):
        tensors = {name: lib.tensor(mask) for name, mask in given.items()}
        if masks == "causal" and lib is ad:
            tensors = {"is_causal": True}
        return layer(*inputs, need_weights=need_weights, average_attn_weights=masks != "per head", **tensors)

    def build(lib):
        layer = lib.nn.MultiheadAttention(6, 3, **options).double()
        for parameter in layer.parameters():
            lib.nn.init.normal_(parameter)
        return layer

    shapes = (4, 6), (5, options.get("kdim", 6)), (5, options.get("vdim", 6))
    inputs = sequences(rng, batch, options.get("batch_first"), *shapes)
    assert_same_results(torch, built_twice(torch, build), call, inputs)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "norm_first": True, "activation": "gelu", "bias": False}]
)
def test_transformer_matches_pytorch(torch, rng, batch, options):
    shapes = {"src_mask": (5, 5), "memory_mask": (4, 5), "tgt_key_padding_mask": (*batch, 4)}
    shapes |= {"src_key_padding_mask": (*batch, 5), "memory_key_padding_mask": (*batch, 5)}
    masks = {name: hidden(rng, *shape) for name, shape in shapes.items()}

    def call(lib, model, src, tgt):
        causal = model.generate_square_subsequent_mask(4, dtype=lib.float64)
        return model(src, tgt, tgt_mask=causal, **{name: lib.tensor(mask) for name, mask in masks.items()})

    models = twins(torch, "Transformer", 6, 2, 2, 2, 7, 0.0, **options)
    assert_same_results(torch, models, call, sequences(rng, batch, options.get("batch_first"), (5, 6), (4, 6)))


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_query_that_sees_no_key_has_no_weights_and_finite_gradients(need_weights):
    layer, x = nn.MultiheadAttention(4, 2), ad.randn(3, 2, 4, requires_grad=True)
    y, weights = layer(x, x, x, ad.tensor([[False] * 3, [True] * 3]), need_weights)
    y.sum().backward()
    assert not y[:, 1].any() and y[:, 0].all() and not (need_weights and weights[1].any())
    assert all(np.isfinite(leaf.grad.numpy()).all() for leaf in (x, *layer.parameters()))


def test_dropout_drops_weights_in_training_only():
    weights = F.scaled_dot_product_attention(ad.zeros(400, 1), ad.zeros(4, 1), ad.eye(4), dropout_p=0.5)
    assert set(weights.flatten().tolist()) == {0, 0.5}
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5), ad.randn(3, 2, 4)
    assert not ad.equal(layer(x), layer(x))
    assert ad.equal(layer.eval()(x), layer(x))


def test_empty_sequences():
    assert F.scaled_dot_product_attention(ad.ones(2, 3), ad.ones(0, 3), ad.ones(0, 1)).tolist() == [[0], [0]]
    assert F.scaled_dot_product_attention(ad.ones(0, 3), ad.ones(2, 3), ad.ones(2, 1)).shape == (0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.scaled_dot_product_attention(x, x, x[:, :2]), r"\(2, 2, 4\)"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, ad.zeros(3, 4)), r"and \(3, 4\)"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, ad.zeros(3, 3).long()), "int64"),
        (lambda x: F.scaled_dot_product_attention(ad.ones(3, 3, 4), x, x, enable_gqa=True), "must divide"),
        (lambda x: nn.MultiheadAttention(4, 3), "multiple"),
        (lambda x: nn.MultiheadAttention(4, 2)(x, x[:, :1], x[:, :1]), r"\(2, 1, 4\)"),
        (lambda x: nn.MultiheadAttention(4, 2)(x, x, x, ad.zeros(2, 3)), r"key_padding_mask.*\(3, 2\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(ad.ones(2, 3, 4))
