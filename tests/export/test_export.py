"""The arguments of `onnx.export`, its files, and what it refuses."""

import dataclasses
import importlib.util
import io

import numpy as np
import pytest

import autodiff as ad
import nn
from nn import functional as F
from tests.export.harness import assert_agrees, exported, kinds_in, onnx, run, session_of


def small_network():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.GELU(), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.LayerNorm(16), nn.Linear(16, 40), nn.Softmax(1))


def ports(session):
    return [(x.name, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize("opset", [11, 17, 23])
def test_a_module_is_written_for_evaluation_and_left_as_it_was(opset):
    model = small_network()
    model[3].eval()
    names = {
        "input_names": ["images"],
        "output_names": ["odds"],
        "dynamic_axes": {"images": {0: "n"}, "odds": {0: "n"}},
    }
    source = exported(model, ad.randn(1, 3, 8, 8), opset_version=opset, do_constant_folding=True, **names)
    assert model.training and not model[3].training and model[1].num_batches_tracked == 0
    assert ports(session_of(source)) == [("images", ["n", 3, 8, 8]), ("odds", ["n", 40])]
    file = onnx.load_from_string(source)
    assert file.opset_import[0].version == opset and "0.weight" in [x.name for x in file.graph.initializer]
    assert_agrees(source, model.eval(), ad.randn(5, 3, 8, 8))


def test_nested_arguments_keywords_and_results():
    @dataclasses.dataclass
    class Result:
        total: ad.Tensor
        parts: dict
        absent: None = None

    def model(pair, scale, *, shift):
        return Result((pair[0] + pair[1]) * scale + shift, {"same": pair[0], "fixed": ad.ones(2)})

    x, batch = ad.randn(2, 3), ad.onnx.Dim("batch", max=8)
    shapes = {"pair": [{0: batch}, (batch, None)], "shift": None}
    source = exported(model, [x, x], 2, kwargs={"shift": ad.ones(3)}, dynamic_shapes=shapes)
    rows = ["batch", 3]
    assert ports(session_of(source)) == [
        ("pair_0", rows), ("pair_1", rows), ("shift", [3]), ("total", rows), ("parts.same", rows), ("parts.fixed", [2])
    ]  # fmt: skip
    total, same, _ = run(source, ad.ones(4, 3), ad.zeros(4, 3), ad.ones(3))
    assert (total == 3).all() and (same == 1).all()
    assert_agrees(exported(lambda x, y: x - y, x, {"y": 2 * x}), ad.sub, x, x + 1)


def test_external_data(tmp_path, monkeypatch):
    model, x = small_network().eval(), ad.randn(2, 3, 8, 8)
    ad.onnx.export(model, x, tmp_path / "whole.onnx")
    ad.onnx.export(model, x, str(tmp_path / "asked.onnx"), external_data=True)
    monkeypatch.setattr("autodiff.onnx.files.LARGEST_INSIDE", 1000)
    ad.onnx.export(model, x, tmp_path / "large.onnx")
    for target, options in (io.BytesIO(), {}), (tmp_path / "refused.onnx", {"external_data": False}):
        with pytest.raises(ValueError, match="2 GiB"):
            ad.onnx.export(model, x, target, **options)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["asked.onnx", "asked.onnx.data", "large.onnx", "large.onnx.data", "whole.onnx"]
    for name in "asked", "large", "whole":
        onnx.checker.check_model(path := tmp_path / f"{name}.onnx")
        assert_agrees(path, model, x)


def test_the_program_runs_and_keeps_the_weights_that_it_was_given():
    model, x = nn.Linear(3, 2), ad.randn(4, 3)
    program, wanted = ad.onnx.export(model, (x,)), model(x).detach()
    nn.init.zeros_(model.weight)
    ad.testing.assert_close(program(x), [wanted])
    assert kinds_in(program.model_proto.SerializeToString()) == ["Gemm"]


def test_the_program_takes_keywords_and_dicts_in_any_order():
    one, two, four = (ad.tensor([x]) for x in (1.0, 2.0, 4.0))
    arguments = one, one, {"a": one, "b": one}
    program = ad.onnx.export(lambda x, y, d: (x - y) * d["a"] / d["b"], arguments, input_names=["first"])
    assert program(four, two, one, two)[0].item() == 1
    assert program(four, two, {"b": two, "a": one})[0].item() == 1
    assert program(d={"b": two, "a": one}, y=two, x=four)[0].item() == 1
    assert program(d_1=two, d_0=one, y=two, first=four)[0].item() == 1
    with pytest.raises(TypeError, match="no place for 'z'"):
        program(one, one, one, z=one)


def test_what_the_model_assigns_and_appends_is_put_back():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.lengths = 0, []
            self.register_buffer("table", ad.zeros(0))

        def forward(self, x):
            self.rows, self.table, self.last = self.rows + len(x), ad.arange(len(x)), x
            self.lengths.append(len(x))
            return x + self.table

    exported(model := Growing(), ad.ones(3), dynamic_shapes=[{0: "length"}])
    assert (model.rows, model.lengths, len(model.table), hasattr(model, "last")) == (0, [], 0, False)


def test_weights_as_inputs():
    model, x = nn.Linear(3, 2), ad.randn(4, 3)
    source = exported(model, x, export_params=False)
    assert not onnx.load_from_string(source).graph.initializer
    assert_agrees(source, F.linear, x, ad.randn(2, 3), ad.randn(2))
    source = exported(model, x, keep_initializers_as_inputs=True)
    assert [x.name for x in session_of(source).get_overridable_initializers()] == ["weight", "bias"]
    assert_agrees(source, model, x)


def test_writes_to_inputs_and_buffers_are_undone():
    count, x = ad.ones(100), ad.zeros(100)

    def model(x):
        before = x + count
        count.add_(1)
        return before, x.add_(count)

    before, after = run(exported(model, x), x)
    assert (before == 1).all() and (after == 2).all() and (count == 1).all() and not x.any()


def test_functions_composites_and_users_formulas_are_followed():
    class Doubled(ad.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.view(len(x), -1) * 2

    @ad.elementwise(x=lambda g: g)
    def bent(x):
        return ad.where(x > 0, x * x, ad.sin(x))

    def model(x):
        assert x.isfinite().all()
        return Doubled.apply(x), bent(x), x.logsumexp(1), ad.compile(ad.tanh)(x)

    assert_agrees(exported(model, ad.randn(2, 3), dynamic_shapes=[{0: "n"}]), model, ad.randn(5, 3))


def test_random_draws_are_drawn_anew_and_still_checked():
    source = exported(
        lambda x: (x + ad.randn_like(x), ad.rand(len(x)), ad.rand(len(x))),
        ad.zeros(2),
        dynamic_shapes=[[ad.onnx.Dim.AUTO]],
    )
    normal, first, second = run(source, ad.ones(4000))
    assert abs(normal.mean() - 1) < 0.1 and abs(normal.std() - 1) < 0.1 and abs(first.mean() - 0.5) < 0.05
    assert not np.array_equal(first, second)


def swallowing(x):
    try:
        return ad.tensor(x.numpy())
    except RuntimeError:
        return x


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x.det(), "det has no ONNX form"),
        (lambda x: x if x.sum() > 0 else -x, "depends on the input's values"),
        (lambda x: x * float(x.max()), "depends on the input's values"),
        (lambda x: ad.tensor(np.sin(x.numpy())), r"numpy\(\) has no ONNX form"),
        (lambda x: F.dropout(x), "dropout is on"),
        (lambda x: ad.bernoulli(x.sigmoid()), "bernoulli has no ONNX form"),
        (swallowing, r"numpy\(\) has no ONNX form"),
    ],
)
def test_what_has_no_form_raises_with_the_users_line(model, message):
    with pytest.raises(ad.onnx.ExportError, match=rf"{message}.*, at .*test_export.py:\d+ \(`"):
        ad.onnx.export(model, ad.randn(3, 3), verify=False)


def test_a_model_that_computes_otherwise_when_traced_is_caught():
    with pytest.raises(ad.onnx.ExportError, match="for the example, output differs"):
        ad.onnx.export(lambda x: x + 0.01 * ad.onnx.is_in_onnx_export(), ad.randn(3))


def test_an_order_that_depends_on_rounding_only_warns():
    def model(x):
        return (x * 1e-6 * (-1) ** ad.onnx.is_in_onnx_export() + 0.3).argsort()

    with pytest.warns(UserWarning, match="scores tie"):
        ad.onnx.export(model, ad.rand(20))


def test_lazy_layers_need_a_call_first():
    with pytest.raises(ValueError, match="Call it once"):
        ad.onnx.export(nn.Sequential(nn.LazyLinear(3)), ad.randn(2, 4))


def test_without_the_runtime_it_warns(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.warns(UserWarning, match="not checked"):
        ad.onnx.export(ad.relu, ad.randn(3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"input_names": ["a", "b", "c"]}, ValueError, "3 input_names for 2"),
        ({"input_names": "a"}, TypeError, "lists of names"),
        ({"input_names": ["a"], "output_names": ["a"]}, ValueError, "name of its own"),
        ({"dynamic_axes": {"z": [0]}}, ValueError, r"names \['z'\]"),
        ({"dynamic_axes": {"x": [2]}}, ValueError, "has 2 axes"),
        ({"dynamic_axes": {"x": {0: "n"}, "y": {0: "n"}}}, ValueError, "must have one length"),
        ({"dynamic_shapes": [None]}, ValueError, "must have the form"),
        ({"opset_version": 9}, ValueError, "from 11"),
        ({"opset": 17}, TypeError, "unexpected keyword"),
        ({"custom_translation_table": {1: 2}}, NotImplementedError, "custom_translation_table"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        ad.onnx.export(lambda x, y: x + y, (ad.randn(2, 3), ad.randn(3)), **options)


@pytest.mark.large
@pytest.mark.aliased
def test_a_script_for_pytorch(tmp_path):
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            return x.view(torch.Size([x.shape[0], 6])).sum(1) / torch.sym_max(x.size(0), 3)

    shapes = {"x": {0: torch.export.Dim("batch")}}
    torch.onnx.export(Model().eval(), (torch.ones(4, 2, 3),), tmp_path / "model.onnx", dynamic_shapes=shapes)
    session = session_of(tmp_path / "model.onnx")
    assert [session.run(None, {"x": np.ones((n, 2, 3), np.float32)})[0][0] for n in (2, 12)] == [2, 0.5]
