"""What version 0.1 pickled still opens. If a module moves, add a row to autodiff/compat/moved.py."""

import gzip
import io
import pickle
from pathlib import Path

import pytest

import autodiff as ad
import nn
from tests.stored.write_pickles import public, train

STORED = pickle.loads(gzip.decompress((Path(__file__).parent / "stored" / "pickles-0.1.0.gz").read_bytes()))


def opened(content):
    try:
        return pickle.loads(content)
    except (AttributeError, ImportError):
        return None


def test_each_public_class_and_function_comes_back_as_itself():
    assert [content for path, content in STORED["names"].items() if opened(content) is not public(path)] == []


def test_each_class_inside_a_model_is_found():
    classes = STORED["classes"]
    assert [content for content in classes if getattr(opened(content), "__name__", "") != classes[content]] == []


def test_tensors():
    plain, parameter, largest, size = pickle.loads(STORED["tensors"])
    assert type(plain) is ad.Tensor and plain.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert type(parameter) is nn.Parameter and parameter.requires_grad
    assert (largest.values.item(), largest.indices.item(), size.numel()) == (5, 1, 6)


def test_a_model_with_its_optimizer_and_scheduler_trains_on_as_it_would_have():
    model, optimizer, scheduler = pickle.loads(STORED["run"])
    assert train(model, optimizer, scheduler) == pytest.approx(STORED["losses"], rel=1e-4)
    assert "3.weight_g" in model.state_dict()


def test_new_pickles_of_tensors_name_only_modules_that_stay():
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps([ad.ones(1), nn.Parameter(ad.ones(1)), nn.Buffer(ad.ones(1))]))).load()
    ours = {module for module in named if not module.startswith("numpy")}
    assert ours == {"autodiff.pickling", "autodiff.core.tensor", "autodiff.parameter"}
