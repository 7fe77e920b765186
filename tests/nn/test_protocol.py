"""Module's protocol as libraries use it. Each scenario runs on PyTorch and on tapegrad, and the two must agree."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import autodiff as ad
import nn
from autodiff.ops.neural.kept_weights import kept_bytes
from tests.twins import turn_on_pytorch_meaning

pytestmark = pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
EVERYWHERE, UNDER_THE_ALIAS = [], []


def hooks_of_all(lib):
    return lib.nn.module if lib is ad else lib.nn.modules.module


def ones(lib, *sizes):
    layer = lib.nn.Linear(*sizes)
    for parameter in layer.parameters():
        lib.nn.init.ones_(parameter)
    return layer


@EVERYWHERE.append
def order_of_forward_hooks(lib):
    layer, story, everyone = ones(lib, 2, 1), [], hooks_of_all(lib)
    layer.register_forward_pre_hook(lambda m, args: story.append("pre") or args[0] * 2)
    layer.register_forward_pre_hook(lambda m, a, k: story.append(sorted(k)), with_kwargs=True, prepend=True)
    layer.register_forward_hook(lambda m, args, y: y + 1)
    layer.register_forward_hook(lambda m, a, k, y: y * 10, with_kwargs=True, prepend=True)
    with (
        everyone.register_module_forward_pre_hook(lambda m, args: story.append(type(m).__name__)),
        everyone.register_module_forward_hook(lambda m, a, k, y: -y, with_kwargs=True),
    ):
        story.append(lib.nn.Sequential(layer)(lib.ones(2)).tolist())
    return story, lib.nn.Sequential(layer)(lib.ones(2)).tolist()


@EVERYWHERE.append
def hooks_that_always_run(lib):
    layer, story = ones(lib, 2, 1), []
    layer.register_forward_hook(lambda m, args, y: story.append("usual"))
    layer.register_forward_hook(lambda m, args, y: story.append(y is None), always_call=True)
    layer(lib.ones(2))
    with pytest.raises((RuntimeError, ValueError)):
        layer(lib.ones(3))
    layer.register_forward_hook(lambda m, args, y: 1 / 0)
    layer.register_forward_hook(lambda m, args, y: story.append("last"), always_call=True)
    with pytest.raises(ZeroDivisionError):
        layer(lib.ones(2))
    return story


@EVERYWHERE.append
def backward_hooks(lib):
    layer, story, x = ones(lib, 2, 1), [], lib.ones(1, 2, requires_grad=True)
    layer.register_full_backward_pre_hook(lambda m, out: (out[0] * 3,))
    layer.register_full_backward_hook(lambda m, into, out: story.append(out[0].tolist()) or (into[0] + 1,))
    with hooks_of_all(lib).register_module_full_backward_pre_hook(lambda m, out: (out[0] + 1,)):
        layer(x).sum().backward()
    relu = lib.nn.ReLU(inplace=True)
    relu.register_backward_hook(lambda m, into, out: (into[0].clamp(min=0),))
    relu(x * 2).matmul(lib.tensor([1.0, -1.0])).sum().backward()
    return story, x.grad.tolist(), layer.weight.grad.tolist()


@EVERYWHERE.append
def editing_tables_of_hooks(lib):
    layer, x = ones(lib, 1, 1), lib.ones(1)
    handle = layer.register_forward_hook(lambda m, a, k, y: y * 2, with_kwargs=True)
    story = [list(layer._forward_hooks) == [handle.id], copy.deepcopy(layer)(x).item()]
    layer._forward_hooks = OrderedDict()
    story.append(layer(x).item())
    layer.register_forward_hook(lambda m, a, y: y * 5)
    fresh = ones(lib, 1, 1)
    fresh._forward_pre_hooks[0] = lambda m, args: args[0] * 7
    return story, layer(x).item(), fresh(x).item()


@EVERYWHERE.append
def editing_tables_of_members(lib):
    model = lib.nn.Sequential(lib.nn.BatchNorm1d(2), lib.nn.ReLU())
    model[0]._parameters["weight"] = lib.nn.Parameter(lib.full((2,), 3.0))
    model[0]._buffers["extra"] = lib.zeros(1)
    model[0]._non_persistent_buffers_set.add("running_var")
    model._modules = {"0": model[0]}
    unsaved = {"other"} | model[0]._non_persistent_buffers_set
    return len(model), model[0].weight.tolist(), model[0].extra.tolist(), list(model.state_dict()), unsaved


@EVERYWHERE.append
def patched_registration(lib):
    original, story = lib.nn.Module.register_parameter, []

    def register(module, name, parameter):
        original(module, name, parameter)
        module._parameters[name] = lib.nn.Parameter(parameter.double(), **vars(parameter))

    def note(module, name, member):
        story.append(name)

    with pytest.MonkeyPatch.context() as patch, hooks_of_all(lib).register_module_module_registration_hook(note):
        patch.setattr(lib.nn.Module, "register_parameter", register)
        holder = lib.nn.Module()
        holder.scale, holder.child = lib.nn.Parameter(lib.ones(2)), lib.nn.ReLU()
    return story, holder.scale.dtype == lib.float64


@UNDER_THE_ALIAS.append
def only_registered_members_count(lib):
    model = lib.nn.Module()
    model.listed, model.kept = [lib.nn.Linear(1, 1)], lib.nn.Linear(1, 1)
    object.__setattr__(model, "teacher", lib.nn.Linear(1, 1))
    model.register_parameter("later", None)
    model.first, model.later = lib.nn.Parameter(lib.ones(1)), lib.nn.Parameter(lib.ones(1))
    model.eval()
    return list(model.state_dict()), model.listed[0].training, list(vars(model)["_modules"]), "kept" in dir(model)


@UNDER_THE_ALIAS.append
def wrappers_and_shallow_copies(lib):
    class Wrapper(lib.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

    wrapper = Wrapper(lib.nn.Sequential(OrderedDict(first=ones(lib, 1, 1))))
    shell = copy.copy(wrapper.inner)
    shell.second = lib.nn.ReLU()
    wrapper.first._parameters["weight"] = lib.full((1, 1), 2.0, requires_grad=True) * 2
    return len(wrapper.inner), wrapper.get_submodule("first")(lib.ones(1)).item(), hasattr(wrapper, "absent")


@UNDER_THE_ALIAS.append
def editing_a_model_while_walking_it(lib):
    shared = lib.nn.BatchNorm1d(1)
    model, story = lib.nn.Sequential(lib.nn.ReLU(), lib.nn.ReLU(), shared, shared), []
    for name, module in model.named_modules(prefix="top"):
        story.append(name)
        if module is model[0]:
            model[1] = lib.nn.Sequential(lib.nn.Linear(1, 1))
    repeats = model.named_buffers(remove_duplicate=False)
    return story, [name for name, _ in (*model.named_parameters(), *repeats, *model.named_children())]


@UNDER_THE_ALIAS.append
def containers_with_anything(lib):
    layers = lib.nn.ModuleList([None, lib.nn.Linear(1, 1), lib.nn.ReLU()])
    layers.insert(1, None)
    del layers[-1]
    named = lib.nn.ModuleDict({"a": None, "b": lib.nn.Linear(1, 1)})
    values = lib.nn.ParameterDict({"z": lib.ones(1), "a": None, "m": lib.nn.Linear(1, 1)})
    values.pop("z")
    listed = lib.nn.ParameterList([lib.ones(1), None, lib.ones(2)])
    model = lib.nn.Sequential(layers, named, values, listed)
    model.load_state_dict(model.double().state_dict())
    holes = [
        [item is None for item in items] for items in (layers, layers[1:], named.values(), values.values(), listed)
    ]
    return holes, list(model.state_dict()), "a" in named, len(listed[-1])


@UNDER_THE_ALIAS.append
def small_habits(lib):
    layer, lstm = lib.nn.Linear(1, 1, dtype=lib.complex64).double(), lib.nn.RNNBase("GRU", 2, 3, bias=False)
    names = [name for name, _ in layer._named_members(lambda module: module._parameters.items(), "top")]
    wide = lib.nn.Conv2d(1, 1, np.array([3, 1]), padding=np.array([1, 0]))(lib.ones(1, 4, 4)).shape
    layers = repr(lib.nn.ModuleList([lib.nn.Tanh(), lib.nn.Tanh(), lib.nn.Sigmoid()]))
    options = lib.nn.factory_kwargs({"device": None, "factory_kwargs": {"dtype": None}})
    return layer.weight.dtype == lib.complex64, names, wide, layers, [x.shape for x in lstm._flat_weights], options


@UNDER_THE_ALIAS.append
def live_state(lib):
    model = lib.nn.Sequential(ones(lib, 1, 1))
    state = model.state_dict()
    state["0.weight"].mul_(3)
    model(lib.ones(1)).backward()
    lib.optim.SGD(model.parameters(), lr=0.5).step()
    return type(state), list(state._metadata), state["0.weight"].tolist(), model[0].weight.tolist()


@UNDER_THE_ALIAS.append
def loading_what_fits(lib):
    layer, state = ones(lib, 1, 2), {"weight": lib.zeros(2, 1), "bias": lib.zeros(3), "other": lib.zeros(1)}
    with pytest.raises(RuntimeError) as failure:
        layer.load_state_dict(state)
    lines = [line[:30] for line in str(failure.value).splitlines()]
    loaded, old = layer.weight.tolist(), layer.bias
    state = {"weight": lib.zeros(2, 1, dtype=lib.float64), "bias": lib.nn.Parameter(lib.zeros(2))}
    result = layer.load_state_dict(state, assign=True)
    state["weight"] += 4
    return lines, loaded, repr(result), layer.weight.tolist(), layer.bias is state["bias"], old.tolist()


@pytest.mark.parametrize("scenario", EVERYWHERE)
def test_natively(torch, scenario):
    assert scenario(ad) == scenario(torch)
    assert not nn.ReLU()._may_have_hooks


@pytest.mark.parametrize("scenario", EVERYWHERE + UNDER_THE_ALIAS)
def test_under_the_alias(torch, scenario, pytorch_meaning):
    assert scenario(ad) == scenario(torch)


def test_members_from_before_the_constructor_count(pytorch_meaning):
    layer = object.__new__(nn.Linear)
    layer.first, layer.scale, layer.count = nn.Linear(1, 1, bias=False), nn.Parameter(ad.ones(1)), nn.Buffer(ad.ones(1))
    layer.__init__(1, 1, bias=False)
    assert list(layer.state_dict()) == ["scale", "weight", "count", "first.weight"]


def test_pickles_go_between_the_layouts():
    def build():
        model = nn.Sequential(ones(ad, 2, 2), nn.BatchNorm1d(2)).eval()
        model[1].register_buffer("scratch", ad.ones(1), persistent=False)
        return model

    native = build()
    with pytest.MonkeyPatch.context() as patch:
        turn_on_pytorch_meaning(patch)
        pickled, arrived = pickle.dumps(build()), pickle.loads(pickle.dumps(native))
        assert list(arrived.state_dict()) == list(native.state_dict())
    returned = pickle.loads(pickled)
    assert list(returned.state_dict()) == list(native.state_dict()) and len(returned) == 2
    assert returned(ad.ones(1, 2)).tolist() == native(ad.ones(1, 2)).tolist()


@ad.no_grad()
def test_a_live_state_dict_and_packed_weights(pytorch_meaning):
    layer, x, before = nn.Linear(512, 512, bias=False), ad.randn(32, 512), kept_bytes()
    state = layer.state_dict()
    for _ in range(20):
        y = layer(x)
    assert kept_bytes() > before
    state["weight"].mul_(2)
    assert layer(x).equal(2 * y)


@pytest.mark.parametrize("has_tables", [False, True])
def test_compiling_in_place(has_tables, request):
    if has_tables:
        request.getfixturevalue("pytorch_meaning")
    model, x = nn.Sequential(ones(ad, 2, 2), nn.ReLU()), ad.ones(1, 2)
    model.compile(fullgraph=True)
    assert [model(x).tolist() for _ in range(3)] == [[[3, 3]]] * 3
    model[0]._parameters["bias"] = nn.Parameter(ad.zeros(2))
    assert model(x).tolist() == [[2, 2]]
    model[0].register_forward_hook(lambda module, args, y: y * 2)
    assert model(x).tolist() == copy.deepcopy(model)(x).tolist() == [[4, 4]]


@pytest.mark.large
def test_the_library_registers_all_its_members(request):
    names = [name for name in nn.models.names() if name.endswith("_mini")]
    native = {name: set(nn.models.create(name).state_dict()) for name in names}
    request.getfixturevalue("pytorch_meaning")
    assert {name: set(nn.models.create(name).state_dict()) for name in names} == native
