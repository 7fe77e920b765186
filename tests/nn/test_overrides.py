"""What a subclass overrides, or a hook asks for, has the effect that it has in PyTorch."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest

import autodiff as ad
from autodiff.trees import leaves, map_leaves

PROGRAMS = []
program = PROGRAMS.append


def filled(lib, model):
    """The model, with values that are the same in both libraries."""
    rng = np.random.default_rng(0)
    with lib.no_grad():
        for _, parameter in sorted(model.named_parameters()):
            parameter.copy_(lib.tensor(rng.standard_normal(tuple(parameter.shape)) / 2))
    return model


def ramp(lib, *shape):
    return lib.arange(float(np.prod(shape))).reshape(shape).sin()


def dtypes_of(tensors):
    return [str(x.dtype).removeprefix("torch.") for x in tensors]


@program
def constructors_along_the_mro(lib):
    calls = []

    class Plain:
        def __init__(self, *args):
            calls.append(args)

    class Stops(lib.nn.Module, Plain):
        pass

    class GoesOn(lib.nn.Module, Plain):
        call_super_init = True

    class Counting(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", lib.zeros(1))

    Stops(), GoesOn(1, 2)
    with pytest.raises(TypeError):
        Stops(1)
    layers = {"Linear": (1, 1), "Conv1d": (1, 1, 1), "BatchNorm1d": (1,), "GRU": (1, 1), "ReLU": (), "Sequential": ()}
    mixed = [type("Mixed", (getattr(lib.nn, name), Counting), {})(*args) for name, args in layers.items()]
    return calls, [sorted(layer.state_dict()) for layer in mixed]


@program
def apply_reaches_what_is_no_member(lib):
    class Cached(lib.nn.Linear):
        def _apply(self, fn, recurse=True):
            self.table = fn(self.table)
            return super()._apply(fn, recurse)

    model = lib.nn.Sequential(lib.nn.Sequential(layer := Cached(1, 1)))
    layer.table, seen = lib.ones(1), []
    for convert in (model.double, model.half, model.float, lambda: model.to(lib.float64), model.cpu):
        assert convert() is model
        seen.append(dtypes_of([layer.table, layer.weight]))
    return seen


@program
def apply_keeps_a_buffer_in_single_precision(lib):
    class Rotary(lib.nn.Linear):
        def _apply(self, fn):
            angles = self.angles
            super()._apply(fn)
            self.angles = angles
            return self

    layer, given = Rotary(1, 1), lib.tensor([1e-9])
    layer.register_buffer("angles", lib.tensor([1e-9]))
    layer.register_buffer("given", given)
    lib.nn.Sequential(layer).half()
    return dtypes_of([layer.weight, layer.angles, layer.given, given]), layer.angles * 1e9


@program
def gradients_stay_the_same_objects(lib):
    model, bucket = filled(lib, lib.nn.Linear(2, 1)), lib.ones(3)
    model.weight.grad, model.bias.grad = gradients = bucket[:2].view(1, 2), bucket[2:]
    model.to("cpu").float().zero_grad(set_to_none=False)
    model(ramp(lib, 2)).backward()
    first = bucket.clone()
    lib.optim.SGD(model.parameters()).zero_grad(set_to_none=False)
    model(2 * ramp(lib, 2)).backward()
    return first, bucket, model.double().weight.grad is gradients[0], dtypes_of(gradients)


@program
def saving_and_loading_overrides(lib):
    class Scaled(lib.nn.Linear):
        scale = 3.0

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "kernel"] = destination.pop(prefix + "weight").T
            destination[prefix + "scale"] = lib.tensor(self.scale)

        def _load_from_state_dict(self, state, prefix, *rest):
            self.scale, state[prefix + "weight"] = state.pop(prefix + "scale").item(), state.pop(prefix + "kernel").T
            super()._load_from_state_dict(state, prefix, *rest)
            self.total = self.weight.sum().item()

    source, target = (lib.nn.Sequential(lib.nn.ReLU(), Scaled(2, 3)) for _ in range(2))
    source[1].scale = 5.0
    keys = target.load_state_dict(state := filled(lib, source).state_dict())
    return list(state), tuple(keys), target[1].scale, target[1].total, target[1].weight


@program
def a_childs_state_dict(lib):
    class Adapter(lib.nn.Linear):
        def state_dict(self, destination=None, prefix="", keep_vars=False):
            state = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
            del state[prefix + "weight"]
            return state

    model, given = lib.nn.ModuleDict({"a": Adapter(1, 1), "b": lib.nn.Linear(1, 1)}), OrderedDict(first=1)
    assert model.state_dict(destination=given, prefix="net.") is given
    return list(given), list(model["a"].state_dict()), model.state_dict(keep_vars=True)["a.bias"] is model["a"].bias


@program
def a_parent_renames_and_resizes(lib):
    class Growing(lib.nn.Module):
        def _load_from_state_dict(self, state, prefix, *rest):
            state[prefix + "head.weight"] = state.pop(prefix + "fc.weight")
            self.head = lib.nn.Linear(2, len(state[prefix + "head.weight"]), bias=False)
            super()._load_from_state_dict(state, prefix, *rest)

    model = lib.nn.Sequential(Growing())
    keys = model.load_state_dict({"0.fc.weight": ramp(lib, 3, 2), "0.other": lib.ones(1)}, strict=False)
    return tuple(keys), model[0].head.weight


@program
def state_hooks(lib):
    model, calls = filled(lib, lib.nn.Sequential(lib.nn.Linear(1, 1), lib.nn.Linear(1, 1))), []

    def rename(module, state, prefix, metadata):
        state[prefix + "w"] = state.pop(prefix + "weight")

    def double(module, state, prefix, metadata, strict, missing, unexpected, errors):
        state[prefix + "weight"] = 2 * state.pop(prefix + "w")

    model[1].register_state_dict_pre_hook(lambda module, *args: calls.append(args))
    model[1].register_state_dict_post_hook(rename)
    model[0].register_state_dict_post_hook(lambda *_: calls.append("removed")).remove()
    model._register_state_dict_hook(lambda module, state, *_: {k: v for k, v in state.items() if k != "0.bias"})
    model[1].register_load_state_dict_pre_hook(double)
    model[0]._register_load_state_dict_pre_hook(lambda state, prefix, *_: calls.append((prefix, sorted(state))))
    model[1].register_load_state_dict_post_hook(lambda module, keys: calls.append(module.weight.item()))
    model.register_load_state_dict_post_hook(lambda module, keys: keys.missing_keys.remove("0.bias"))
    state = model.state_dict()
    return list(state), tuple(model.load_state_dict(state)), calls


@program
def versions(lib):
    seen = []

    class Old(lib.nn.Linear):
        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            seen.append(dict(metadata))
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    class New(Old):
        _version = 3

    old, new = lib.nn.Sequential(Old(1, 1)), lib.nn.Sequential(New(1, 1))
    for state in (old.state_dict(), copy.deepcopy(new.state_dict()), dict(new.state_dict())):
        new.load_state_dict(state)
    new.load_state_dict(pickle.loads(pickle.dumps(new.state_dict())), assign=True)
    return seen


@program
def a_wrapper_that_forwards_attributes(lib):
    class Counter(lib.nn.Linear):
        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    class Wrapper(lib.nn.Module):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(self.inner, name)

    model = Wrapper()
    model.inner = Counter(2, 1)
    model.load_state_dict({"inner._extra_state": 7}, strict=False)
    return list(model.state_dict()), model.count, model.in_features


@program
def listings(lib):
    class Hiding(lib.nn.Sequential):
        def named_modules(self, *args, **kwargs):
            yield next(super().named_modules(*args, **kwargs))

    class Frozen(lib.nn.Sequential):
        def children(self):
            return iter([self[0]])

    hiding = lib.nn.Sequential(lib.nn.Linear(1, 1), Hiding(lib.nn.Linear(1, 1)))
    frozen = lib.nn.Sequential(Frozen(lib.nn.Linear(1, 1), lib.nn.Linear(1, 1))).eval().double()
    pairs = [*hiding.named_parameters("net"), *frozen.named_modules(memo={frozen[0][0]})]
    return [name for name, _ in pairs], [x.training for x in frozen.modules()], dtypes_of(frozen.parameters())


@program
def registration(lib):
    calls = []

    class Watching(lib.nn.Module):
        def register_parameter(self, name, param):
            calls.append(name)
            super().register_parameter(name, param)

        def register_buffer(self, name, tensor, persistent=True):
            calls.append((name, persistent))
            super().register_buffer(name, tensor, persistent)

        def __setattr__(self, name, value):
            if type(value) is lib.Tensor and name == "mask":
                self.register_buffer(name, value, False)
            else:
                super().__setattr__(name, value)

    model = Watching()
    model.weight, model.mask, model.mean = lib.nn.Parameter(lib.ones(1)), lib.ones(1), lib.nn.Buffer(lib.ones(1))
    model.mean = lib.zeros(1)
    return calls, list(model.state_dict())


@program
def calling_copying_and_naming(lib):
    class Shifted(lib.nn.ReLU):
        def _call_impl(self, x):
            return super()._call_impl(x) + self.shift

        def __setstate__(self, state):
            super().__setstate__(state | {"shift": 2})

        def _get_name(self):
            return "Shift"

    layer = copy.deepcopy(Shifted())
    return lib.nn.Sequential(layer)(ramp(lib, 6)), repr(layer).partition("(")[0]


@program
def containers(lib):
    calls = []

    class Backwards(lib.nn.Sequential):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    class Residual(lib.nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def watching(kind, *names):
        def watch(name):
            return lambda self, *args: calls.append(name) or getattr(kind, name)(self, *args)

        return type("Watching", (kind,), {name: watch(name) for name in names})

    layers = lib.nn.Sigmoid(), lib.nn.ReLU(), lib.nn.Softplus()
    for kind, items in (lib.nn.Sequential, layers[:1]), (lib.nn.ModuleList, [layers[:1]]):
        watching(kind, "add_module", "append", "extend")(*items).extend(layers[1:2]).append(layers[2])
    table = watching(lib.nn.ModuleDict, "add_module", "update", "__setitem__", "__delitem__")
    table(), table({"a": layers[0]}).pop("a")
    return calls, Backwards(*layers)(ramp(lib, 6)), Residual(*layers)[:2](ramp(lib, 6))


@program
def norms(lib):
    class AnyRank(lib.nn.BatchNorm2d):
        def _check_input_dim(self, input):
            pass

        def reset_running_stats(self):
            self.running_var.fill_(4)

    class Gained(lib.nn.InstanceNorm1d):
        def _apply_instance_norm(self, input):
            return 2 * super()._apply_instance_norm(input)

    x = ramp(lib, 2, 2, 3)
    return lib.nn.Sequential(AnyRank(2), lib.nn.ReLU()).eval()(x), Gained(2)(x), Gained(2)(x[0])


@program
def transformer_blocks(lib):
    def scaled(kind, name):
        def block(self, *args, **kwargs):
            return 3 * getattr(kind, name)(self, *args, **kwargs)

        return filled(lib, type("Scaled", (kind,), {name: block})(4, 2, 4, dropout=0.0))

    class Zeroed(lib.nn.Transformer):
        def _reset_parameters(self):
            lib.nn.init.zeros_(self.decoder.norm.weight)

    x, encoder, decoder = ramp(lib, 3, 1, 4), lib.nn.TransformerEncoderLayer, lib.nn.TransformerDecoderLayer
    outputs = [scaled(encoder, name)(x) for name in ("_sa_block", "_ff_block")]
    outputs += [scaled(decoder, name)(x, -x) for name in ("_sa_block", "_mha_block", "_ff_block")]
    return outputs, Zeroed(4, 2, 1, 1, 4, batch_first=True).decoder.norm.weight


@program
def other_layers(lib):
    class Longer(lib.nn.ConvTranspose1d):
        def _output_padding(self, *args):
            return [n + 1 for n in super()._output_padding(*args)]

    class OnesForPadding(lib.nn.Embedding):
        def _fill_padding_idx_with_zero(self):
            self.weight.data[self.padding_idx] = 1

    bilinear = lib.nn.Bilinear(1, 1, 1)
    bilinear.gate = lib.nn.Parameter(lib.tensor(9.0))
    bilinear.reset_parameters()
    return filled(lib, Longer(1, 1, 2, 2))(ramp(lib, 1, 1, 3)), OnesForPadding(2, 2, 0).weight[0], bilinear.gate


@program
def weight_norms(lib):
    older = lib.nn.utils.weight_norm(filled(lib, lib.nn.Linear(2, 2)))
    newer = lib.nn.utils.parametrizations.weight_norm(lib.nn.Linear(2, 2))
    older.weight.sum().backward()
    return older.weight_g.grad, tuple(newer.load_state_dict(older.state_dict(), strict=False)), newer.weight


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
def test_it_acts_as_in_pytorch(torch, run):
    ours, theirs = (map_leaves(lambda x: x.tolist() if hasattr(x, "tolist") else x, run(lib)) for lib in (ad, torch))
    assert leaves(ours) == pytest.approx(leaves(theirs), abs=1e-5)
    assert map_leaves(type, ours) == map_leaves(type, theirs)
