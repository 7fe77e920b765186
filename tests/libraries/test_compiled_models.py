"""`torch.compile` under the alias replays the libraries' models whole, and gives what they give uncompiled."""

import warnings

import pytest

from tests import interpreters
from tests.libraries.harness import _run, difference, plain, randint, randn, require
from tests.libraries.tiny_transformers import inputs_for, tiny_config

large = pytest.mark.large
TRANSFORMERS = """bert gpt2 llama t5 vit bart distilbert roberta gemma2 qwen3 opt phi3 clip whisper wav2vec2 deberta-v2
    modernbert segformer mamba"""
TIMM = {
    **{name: {} for name in ["test_resnet", "test_efficientnet", "test_convnext", "test_nfnet", "test_byobnet"]},
    **{name: {} for name in ["mobilenetv3_small_050", "regnetx_002", "mobilevit_xxs"]},
    "test_vit3": {"img_size": 64},
    "swin_tiny_patch4_window7_224": {"img_size": 64, "depths": (2, 2), "num_heads": (2, 4), "embed_dim": 16},
}


def aliased(function, *args, needs):
    require(needs)
    interpreters.aliased.call(_run, function, args, None)


def replayed(function, *args, **kwargs):
    """The result of a compiled call, which may neither warn nor run any of the library's Python."""
    import sys

    files = set()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* runs .*uncompiled")
        for _ in range(2):  # the first call may fill caches
            function(*args, **kwargs)
        sys.setprofile(lambda frame, event, _: files.add((frame.f_code.co_name, frame.f_code.co_filename)))
        try:
            result = function(*args, **kwargs)
        finally:
            sys.setprofile(None)
    assert not [file for name, file in files if name in ("forward", "_apply_recipe") and "site-packages" in file]
    return result


def tensors_in(output):
    import torch

    return [output] if torch.is_tensor(output) else [y for y in output.values() if torch.is_tensor(y)]


def model_and_inputs(name):
    if name in TIMM:
        import timm

        return timm.create_model(name, num_classes=10, **TIMM[name]), lambda: {"x": randn(2, 3, 64, 64)}
    import transformers

    model = transformers.AutoModel.from_config(tiny_config(name))
    return model, lambda: inputs_for(model)


def predicts(name):
    import torch

    model, inputs = model_and_inputs(name)
    compiled = torch.compile(model.eval())
    with torch.no_grad():
        replayed(compiled, **inputs())
        got, want = compiled(**(other := inputs())), model(**other)
    assert type(got) is type(want)
    difference(plain(tensors_in(got)), plain(tensors_in(want)), 1e-4)


@pytest.mark.parametrize("name", [pytest.param(name, marks=large) for name in (*TRANSFORMERS.split(), *TIMM)])
def test_a_model_replays_whole(name):
    aliased(predicts, name, needs="timm transformers")


def predicts_in_parts(name):
    import torch

    model, inputs = model_and_inputs(name)
    compiled = torch.compile(model.eval())
    with torch.no_grad(), pytest.warns(UserWarning, match="in parts"):
        for given in [inputs() for _ in range(5)]:
            difference(plain(tensors_in(compiled(**given))), plain(tensors_in(model(**given))), 1e-4)
    assert "Attention" in compiled._replaying.explain() or "DecoderLayer" in compiled._replaying.explain()


@large
def test_a_mixture_of_experts_replays_in_parts():
    aliased(predicts_in_parts, "mixtral", needs="transformers")


def trains(name):
    import torch

    (model, inputs), found = model_and_inputs(name), []
    given = inputs()
    replayed(compiled := torch.compile(model.train()), **given)
    for call in (model, compiled):
        model.zero_grad()
        torch.manual_seed(0)
        tensors_in(call(**given))[0].sin().sum().backward()
        found.append(plain(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])))
    difference(*found, 1e-3)


@large
@pytest.mark.parametrize("name", ["bert", "llama", "test_vit3", "test_resnet"])
def test_a_model_trains(name):
    aliased(trains, name, needs="timm transformers")


def generates(kind):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind, initializer_range=0.5)).eval()
    prompts = [4 + randint(90, 2, 5) for _ in range(2)]
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    want = [model.generate(prompt, **options).tolist() for prompt in prompts]
    forward, runs = model.forward, []
    model.lm_head.register_forward_hook(lambda *_: runs.append(1))
    model.forward = torch.compile(forward)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* runs .*uncompiled")
        assert [model.generate(prompt, **options).tolist() for prompt in prompts] == want
    # One recording for the prompt, and one for all the steps after it.
    assert len(runs) == 16 and len(model.forward._entries) == 2


@large
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generate_with_a_static_cache(kind):
    aliased(generates, kind, needs="transformers")


def rearranges():
    import einops
    import torch
    from einops.layers.torch import Rearrange

    flatten = Rearrange("b c h w -> b (c h w)")

    def function(x):
        patches = einops.rearrange(x, "b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2)
        tokens, shapes = einops.pack([einops.repeat(patches[0, 0], "d -> b d", b=len(x)), patches], "b * d")
        scores = einops.einsum(tokens, tokens, "b i d, b j d -> b i j")
        return einops.reduce(scores, "b i j -> b i", "mean"), einops.unpack(tokens, shapes, "b * d")[1] * 2, flatten(x)

    compiled = torch.compile(function)
    for batch in (2, 3):
        x = randn(batch, 3, 4, 4)
        difference(plain(replayed(compiled, x)), plain(function(x)), 1e-5)
    with warnings.catch_warnings(action="error"):
        for batch in range(4, 12):
            assert len(compiled(randn(batch, 3, 4, 4))[0]) == batch


def test_einops():
    aliased(rearranges, needs="einops")
