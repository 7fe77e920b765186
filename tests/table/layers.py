"""Activations, normalisation and dropout."""

import numpy as np
from scipy import special

from tests.table import Case, positive, uniform

WIDE = uniform(-7, 7, 3, 4)


def functional(label, inputs, *args, numpy=None, torch=True, empty=False, **options):
    """The case of `F.<name>(*inputs, *args, **options)`. A label is the name, with an optional -suffix."""

    def call(lib, *xs):
        return getattr(lib.nn.functional, label.partition("-")[0])(*xs, *args, **options)

    return Case(f"F.{label}", call, inputs, numpy, torch, empty)


def own(label, inputs, numpy, *args, **options):
    """`functional`, for what PyTorch lacks."""
    return functional(label, inputs, *args, numpy=numpy, torch=False, **options)


def dropped(name, **options):
    """Dropout with a fixed seed, which multiplies by what it makes of ones."""

    def call(lib, x):
        lib.manual_seed(0)
        return getattr(lib.nn.functional, name)(x, 0.4, True, **options)

    def by_mask(x):
        import autodiff as ad

        return x * call(ad, ad.ones(x.shape, dtype=ad.float64)).numpy()

    return Case(f"F.{name}", call, [(2, 3, 4)], by_mask, torch=False, vmap=False)


def mask_of_key(lib, x):
    from autodiff.ops.neural.dropout import drop, dropout_mask, keep

    key = lib.tensor([3, 4], dtype=lib.int32)
    return drop(x, key, p=0.5) + keep(x, ~dropout_mask(key, shape=x.shape, p=0.5), p=0.5)


def batch_norm(lib, x, *affine):
    return lib.nn.functional.batch_norm(x, None, None, *affine, training=True)


def activated_norm(name, formula, skips):
    def call(lib, x, weight, bias, skip=None):
        return lib.nn.functional.batch_norm(x, None, None, weight, bias, training=True, skip=skip, activation=name)

    def by_numpy(x, weight, bias, skip=0):
        return formula((x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * weight + bias + skip)

    return Case(f"F.batch_norm-{name}", call, [(6, 3), (3,), (3,), *[(6, 3)] * skips], by_numpy, torch=False)


def batch_norm_eval(lib, x, weight, bias, mean, variance):
    return lib.nn.functional.batch_norm(x, mean, variance, weight, bias)


CASES = [
    *(
        functional(name, [WIDE], empty=True)
        for name in ["relu6", "selu", "gelu", "silu", "mish", "hardswish", "logsigmoid", "softsign"]
    ),
    # PyTorch rounds this slope to float32.
    own("hardsigmoid", [WIDE], lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    functional("tanhshrink", [uniform(-0.6, 0.6, 3, 4)]),
    functional("gelu-near-zero", [lambda rng: rng.uniform(-0.06, 0.06, 12) * (np.arange(12) > 0)]),
    functional("gelu-tanh", [WIDE], approximate="tanh"),
    functional("hardtanh", [WIDE], -2.0, 3.0),
    functional("threshold", [WIDE], 1.0, -3.0),
    functional("leaky_relu", [WIDE], 0.2),
    functional("rrelu", [WIDE]),
    functional("elu", [WIDE], 0.7),
    functional("celu", [WIDE], 0.75),
    functional("softplus", [WIDE], 2.0, 5.0),
    functional("hardshrink", [WIDE], 2.0),
    functional("softshrink", [WIDE], 2.0),
    functional("prelu", [(2, 3, 2), (3,)]),
    functional("prelu-shared", [(4,), (1,)]),
    functional("glu", [(4, 3)], 0),
    own("swish", [(2, 3, 2), (3,)], lambda x, beta: x * special.expit(beta[:, None] * x)),
    own("maxout", [(2, 6)], lambda x: x.reshape(2, 2, 3).max(-1), 3),
    own("cos_minus_x", [WIDE], lambda x: np.cos(x) - x),
    own("min_sin", [WIDE], lambda x: np.minimum(x, np.sin(x))),
    own("max_sigmoid", [WIDE], lambda x: np.maximum(x, special.expit(x))),
    own("x_plus_sinc", [uniform(-0.3, 0.3, 3, 4)], lambda x: x + np.sinc(x / np.pi)),
    Case("softmax", lambda lib, x: x.softmax(-1), [(2, 3)], lambda x: special.softmax(x, -1), empty=True),
    Case("softmax-scalar", lambda lib, x: x.softmax(0), [()]),
    Case("log_softmax", lambda lib, x: lib.log_softmax(x, 1), [(2, 3, 2)], lambda x: special.log_softmax(x, 1)),
    functional("softmin", [(3, 2)], 0),
    own("softmax-temperature", [(2, 3)], lambda x: special.softmax(x / 3, 1), temperature=3),
    dropped("dropout"),
    dropped("dropout1d"),
    Case("F.dropout-mask", mask_of_key, [(3, 4)], lambda x: 2 * x, torch=False),
    Case("F.batch_norm", batch_norm, [(3, 2, 2), (2,), (2,)]),
    activated_norm("relu", lambda y: np.maximum(y, 0), skips=1),
    activated_norm("silu", lambda y: y * special.expit(y), skips=0),
    Case("F.batch_norm-bare", batch_norm, [(4, 3)]),
    Case(
        "F.batch_norm-eval",
        batch_norm_eval,
        [(3, 2), (2,), (2,), (2,), positive(2)],
        lambda x, w, b, mean, variance: (x - mean) / np.sqrt(variance + 1e-5) * w + b,
        torch=False,
    ),
    Case("F.group_norm", lambda lib, x, *affine: lib.nn.functional.group_norm(x, 2, *affine), [(2, 4, 2), (4,), (4,)]),
    functional("instance_norm", [(2, 2, 4)]),
    Case(
        "F.layer_norm",
        lambda lib, x, *affine: lib.nn.functional.layer_norm(x, (2, 3), *affine),
        [(2, 2, 3), (2, 3), (2, 3)],
    ),
    functional("layer_norm-bare", [(2, 4)], [4], empty=True),
    Case("F.rms_norm", lambda lib, x, w: lib.nn.functional.rms_norm(x, [3], w), [(2, 3), (3,)]),
    functional("local_response_norm", [(2, 5, 2)], 4, 0.5, 0.6, 2.0),
    functional("normalize", [(2, 3)]),
    functional("normalize-p", [(2, 3)], 1, 0),
]
