"""Other people's libraries, unchanged: on the real PyTorch, and on tapegrad under the `torch` alias.

A job is a function that imports what it needs, and returns the function to time. PyTorch runs as the library leaves it,
but with an allocator that keeps its memory. tests/libraries/ checks that the numbers agree.
"""

import argparse
import functools
import os
import re
import statistics
import sys
import tempfile
import time
import types
from collections.abc import Callable
from typing import Any

from harness import KEEP_MEMORY, _process, median_seconds

TIMM_MODELS = """resnet50 regnety_016 densenet121 efficientnet_b0 mobilenetv3_large_100 convnext_tiny
    vit_small_patch16_224 swin_tiny_patch4_window7_224 maxvit_pico_rw_256 mobilevit_s levit_128 mixer_s16_224"""


def timm_step(name: str, batch: int, training: bool) -> Callable:
    import timm
    import torch

    model = timm.create_model(name).train(training)
    images, labels = torch.randn(batch, *model.pretrained_cfg["input_size"]), torch.randint(1000, (batch,))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> float:
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        return loss.item()

    return step if training else torch.no_grad()(lambda: model(images).numpy())


def timm_loading(name: str) -> Callable:
    import timm

    return lambda: timm.create_model(name, pretrained=True)


def file_loading(zipped: bool, into_model: bool) -> Callable:
    import timm
    import torch

    model, folder = timm.create_model("resnet50"), tempfile.TemporaryDirectory()
    torch.save(model.state_dict(), f"{folder.name}/weights.pt", _use_new_zipfile_serialization=zipped)
    use = model.load_state_dict if into_model else len
    return lambda: use(torch.load(f"{folder.name}/weights.pt"))


def lora_step(name: str, batch: int, length: int) -> Callable:
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=1e-4)
    tokens = torch.randint(1000, (batch, length))

    def step() -> float:
        optimizer.zero_grad()
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        optimizer.step()
        return loss.item()

    return step


def sentence_step(count: int, training: bool) -> Callable:
    """On lines of Python's own documentation, which differ in length."""
    from pydoc_data.topics import topics

    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train(training)
    lines = [line for line in topics["types"].splitlines() if len(line) > 40][:count]
    criterion, optimizer = MultipleNegativesRankingLoss(model), torch.optim.AdamW(model.parameters(), lr=2e-5)

    def step() -> float:
        optimizer.zero_grad()
        (loss := criterion([model.preprocess(lines[::2]), model.preprocess(lines[1::2])], None)).backward()
        optimizer.step()
        return loss.item()

    return step if training else lambda: model.encode(lines)


def torchvision_step(name: str, shape: tuple[int, ...], **options: object) -> Callable:
    import torch
    import torchvision

    model, images = torchvision.models.get_model(name, **options).eval(), torch.rand(shape)

    def predict() -> object:
        found = model(images)
        found = found[0]["scores"] if isinstance(found, list) else found["out"] if isinstance(found, dict) else found
        return found.numpy()

    return torch.no_grad()(predict)


def torchvision_augmenting(as_tensor: bool) -> Callable:
    import torch
    from torchvision.transforms import v2

    image = torch.randint(256, (375, 500, 3), dtype=torch.uint8).permute(2, 0, 1)
    steps = v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
    recipe, image = (
        v2.Compose([*steps, v2.Normalize([0.5] * 3, [0.2] * 3)]),
        image if as_tensor else v2.ToPILImage()(image),
    )
    return lambda: [recipe(image).numpy() for _ in range(8)]


def pretrained(name: str, head: str = "AutoModel", dtype: str = "float32") -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, head).from_pretrained(name, dtype=dtype)


def tokens(batch: int, length: int) -> dict:
    """Random sequences, of which every second one ends in padding."""
    import torch

    lengths = length - torch.arange(batch)[:, None] % 2 * (length // 4)
    return {
        "input_ids": torch.randint(1000, 9000, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def encoding(name: str, batch: int, length: int) -> Callable:
    import torch

    model = pretrained(name)
    inputs = tokens(batch, length) if length else {"pixel_values": torch.randn(batch, 3, 224, 224)}
    return torch.no_grad()(lambda: model(**inputs).last_hidden_state.numpy())


def generating(name: str, dtype: str, **options: Any) -> Callable:
    """32 new tokens, after a prompt of 32."""
    model = pretrained(name, "AutoModelForSeq2SeqLM" if "t5" in name else "AutoModelForCausalLM", dtype)
    inputs = tokens(1, 32)
    return lambda: model.generate(**inputs, min_new_tokens=32, max_new_tokens=32, **options)


def fine_tuning(name: str, head: str, batch: int, length: int, dtype: str = "float32") -> Callable:
    """The step that `Trainer` makes by default."""
    import torch

    model, inputs = pretrained(name, head, dtype).train(), tokens(batch, length)
    labels = inputs["input_ids"] if "Causal" in head else torch.randint(2, (batch,))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    def step() -> float:
        (loss := model(**inputs, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()
        return loss.item()

    return step


def transformers_loading(name: str) -> Callable:
    from huggingface_hub import try_to_load_from_cache

    pretrained(name)
    folder = os.path.dirname(try_to_load_from_cache(name, "config.json"))  # by name, each load would ask the hub
    return lambda: pretrained(folder, dtype="auto")


def einops_step() -> Callable:
    """Patches and one layer of attention, written in einops alone, forward and backward."""
    import torch
    from einops import einsum, rearrange, reduce

    images, weight = torch.randn(32, 3, 64, 64, requires_grad=True), torch.randn(192, 192, requires_grad=True)

    def step() -> None:
        patches = rearrange(images, "b c (h p) (w q) -> b (h w) (p q c)", p=8, q=8)
        heads = rearrange(einsum(patches, weight, "b n i, i o -> b n o") / 40, "b n (h d) -> b h n d", h=4)
        weights = einsum(heads, heads, "b h i d, b h j d -> b h i j").softmax(-1)
        mixed = rearrange(einsum(weights, heads, "b h i j, b h j d -> b h i d"), "b h n d -> b n (h d)")
        reduce(mixed, "b n d -> b d", "mean").sum().backward()

    return step


def metric_step(names: str, shape: tuple[int, ...], **options: Any) -> Callable:
    """The value of some metrics on one batch: of scores for classes, or of pairs of images."""
    import torch
    import torchmetrics

    kinds = [getattr(torchmetrics.image if len(shape) == 4 else torchmetrics, name) for name in names.split()]
    metrics, guesses = torchmetrics.MetricCollection([kind(**options) for kind in kinds]), torch.rand(shape)
    truth = torch.rand(shape) if len(shape) == 4 else torch.arange(shape[0]) % options.get("num_classes", 2)
    return lambda: (metrics(guesses, truth), metrics.reset())


def ode_step(batch: int, width: int, hidden: int, method: str, adjoint: bool = False) -> Callable:
    import numpy as np
    import torch
    import torchdiffeq

    # The same numbers on both sides, which then take as many steps.
    shapes, rng = [(batch, width), (hidden, width), (width, hidden)], np.random.default_rng(0)
    start, *weights = (torch.tensor(rng.standard_normal(shape, "f4"), requires_grad=True) for shape in shapes)
    weights, linear = [(w / w.shape[1] ** 0.5).detach().requires_grad_() for w in weights], torch.nn.functional.linear
    solve = functools.partial(torchdiffeq.odeint_adjoint, adjoint_params=weights) if adjoint else torchdiffeq.odeint

    def field(t: Any, y: Any) -> Any:
        return linear(linear(y, weights[0]).tanh(), weights[1])

    return lambda: solve(field, start, torch.linspace(0, 1, 10), method=method, rtol=1e-4, atol=1e-5).sum().backward()


MINI_LM, BERT, DISTILBERT = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
)
GPT2, SMOL_LM, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
TRANSFORMERS_JOBS = {
    "MiniLM, encoding 1 × 16": (encoding, MINI_LM, 1, 16),
    "MiniLM, encoding 32 × 64": (encoding, MINI_LM, 32, 64),
    "BERT, encoding 4 × 128": (encoding, BERT, 4, 128),
    "DINOv2-small, encoding 1 image": (encoding, "facebook/dinov2-small", 1, 0),
    "DistilGPT2, generating": (generating, GPT2, "float32"),
    "DistilGPT2, generating with 4 beams": (functools.partial(generating, num_beams=4), GPT2, "float32"),
    "T5-small, generating": (generating, T5, "float32"),
    "SmolLM2-135M, generating": (generating, SMOL_LM, "float32"),
    "SmolLM2-135M, generating in bfloat16": (generating, SMOL_LM, "bfloat16"),
    "SmolLM2-135M, sampling in bfloat16": (
        functools.partial(generating, do_sample=True, top_p=0.9),
        SMOL_LM,
        "bfloat16",
    ),
    "DistilBERT, fine-tuning on 8 × 64": (fine_tuning, DISTILBERT, "AutoModelForSequenceClassification", 8, 64),
    "DistilGPT2, fine-tuning on 2 × 128": (fine_tuning, GPT2, "AutoModelForCausalLM", 2, 128),
    "SmolLM2-135M, fine-tuning on 2 × 128": (fine_tuning, SMOL_LM, "AutoModelForCausalLM", 2, 128),
    "SmolLM2-135M, fine-tuning on 2 × 128 in bfloat16": (
        fine_tuning,
        SMOL_LM,
        "AutoModelForCausalLM",
        2,
        128,
        "bfloat16",
    ),
}

JOBS: dict[str, Callable[[], Callable]] = {}
for _name in TIMM_MODELS.split():
    JOBS[f"timm {_name}, predicting 1"] = functools.partial(timm_step, _name, 1, False)
    JOBS[f"timm {_name}, training on 8"] = functools.partial(timm_step, _name, 8, True)
JOBS["peft: LoRA on SmolLM2-135M, 2 × 128 tokens"] = functools.partial(
    lora_step, "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 128
)
JOBS["sentence-transformers: MiniLM, encoding 1"] = functools.partial(sentence_step, 1, False)
JOBS["sentence-transformers: MiniLM, encoding 128"] = functools.partial(sentence_step, 128, False)
JOBS["sentence-transformers: MiniLM, training on 16 pairs"] = functools.partial(sentence_step, 32, True)
for _name in ("resnet50", "mobilenet_v3_large", "swin_t", "lraspp_mobilenet_v3_large"):
    _options = {"weights_backbone": None} if "lraspp" in _name else {}
    JOBS[f"torchvision {_name}, predicting 1"] = functools.partial(
        torchvision_step, _name, (1, 3, 224, 224), **_options
    )
JOBS["torchvision v2 transforms, 8 uint8 tensors"] = functools.partial(torchvision_augmenting, True)
JOBS["torchvision v2 transforms, 8 PIL images"] = functools.partial(torchvision_augmenting, False)
_CLASSES = {"task": "multiclass", "num_classes": 100}
JOBS |= {
    "einops: attention on patches": einops_step,
    "torchmetrics: accuracy, F1 and confusion, 256 × 100": functools.partial(
        metric_step, "Accuracy F1Score ConfusionMatrix", (256, 100), **_CLASSES
    ),
    "torchmetrics: AUROC, 256 × 100": functools.partial(metric_step, "AUROC", (256, 100), **_CLASSES),
    "torchmetrics: average precision of 100,000": functools.partial(
        metric_step, "AveragePrecision", (100_000,), task="binary"
    ),
    "torchmetrics: SSIM of 8 images": functools.partial(
        metric_step, "StructuralSimilarityIndexMeasure", (8, 3, 128, 128)
    ),
    "torchdiffeq: rk4, 20 × 2": functools.partial(ode_step, 20, 2, 50, "rk4"),
    "torchdiffeq: dopri5, 20 × 2": functools.partial(ode_step, 20, 2, 50, "dopri5"),
    "torchdiffeq: dopri5, 256 × 64": functools.partial(ode_step, 256, 64, 256, "dopri5"),
    "torchdiffeq: dopri5 with the adjoint, 256 × 64": functools.partial(ode_step, 256, 64, 256, "dopri5", True),
}
JOBS["loading: timm's pretrained resnet50"] = functools.partial(timm_loading, "resnet50.a1_in1k")
JOBS["loading: a .pt file of 100 MB"] = functools.partial(file_loading, True, False)
JOBS["loading: that file, into its model"] = functools.partial(file_loading, True, True)
JOBS["loading: the older format, into its model"] = functools.partial(file_loading, False, True)
JOBS |= {f"transformers {name}": functools.partial(*job) for name, job in TRANSFORMERS_JOBS.items()}
JOBS["loading: transformers' BERT"] = functools.partial(transformers_loading, BERT)
JOBS["loading: transformers' SmolLM2-135M"] = functools.partial(transformers_loading, SMOL_LM)


def _start(aliased: bool) -> None:
    if aliased:
        import autodiff

        autodiff.as_torch(quiet=True)
    else:  # torchvision's compiled ops need another build of PyTorch
        sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")


def _measure(name: str, seconds: float) -> float:
    import torch

    torch.manual_seed(0)
    elapsed = median_seconds(JOBS[name](), seconds)
    time.sleep(0.02)  # until this library's idle threads have stopped spinning
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the jobs whose names match")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each job, side and round")
    parser.add_argument("--rounds", type=int, default=2)
    args, ratios = parser.parse_args(), []
    print("| Job | tapegrad, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|")
    with _process("autodiff") as aliased, _process("torch", **KEEP_MEMORY) as real:
        aliased.submit(_start, True).result(), real.submit(_start, False).result()
        for name in filter(re.compile(args.pattern).search, JOBS):
            turns = [side.submit(_measure, name, args.seconds).result() for side in (aliased, real) * args.rounds]
            ours, theirs = min(turns[::2]), min(turns[1::2])
            ratios.append(theirs / ours)
            print(f"| {name} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {theirs / ours:.2f}× |", flush=True)
    slower = sum(ratio < 1 for ratio in ratios)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×; slower in {slower} of {len(ratios)}.")


if __name__ == "__main__":
    main()
