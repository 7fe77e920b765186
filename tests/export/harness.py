"""Running an exported file in ONNX Runtime, apart from the export's own check."""

import io

import numpy as np
from numpy.testing import assert_allclose

import autodiff as ad
from autodiff.trees import leaves
from tests.conftest import oracle

onnx, runtime = oracle("onnx"), oracle("onnxruntime")


def session_of(source):
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return runtime.InferenceSession(source, options, ["CPUExecutionProvider"])


def exported(model, *args, **options):
    """The bytes of a valid file."""
    ad.onnx.export(model, args, file := io.BytesIO(), **options)
    onnx.checker.check_model(onnx.load_from_string(file.getvalue()), full_check=True)
    return file.getvalue()


def run(source, *args):
    session = session_of(source)
    arrays = [np.array(x.detach().numpy()) for x in leaves(args) if isinstance(x, ad.Tensor)]
    return session.run(None, dict(zip([x.name for x in session.get_inputs()], arrays, strict=True)))


def assert_agrees(source, model, *args, tolerance=1e-4):
    got = run(source, *args)
    with ad.no_grad():
        wanted = [np.asarray(x) for x in leaves(model(*args)) if x is not None]
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in wanted]
    for ours, theirs in zip(got, wanted, strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=1e-3)
        assert_allclose(ours.astype(float), theirs.astype(float), rtol=tolerance, atol=tolerance * scale)


def kinds_in(source):
    return [node.op_type for node in onnx.load_from_string(source).graph.node]
