"""Other people's libraries, unchanged: on the real PyTorch, and on tapegrad under the `torch` alias.

A job is a function that imports what it needs, and returns the function to time. PyTorch runs as the library leaves it,
but with an allocator that keeps its memory. tests/libraries/ checks that the numbers agree.
"""

import argparse
import functools
import gc
import os
import re
import statistics
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from harness import KEEP_MEMORY, _process

TIMM_MODELS = [
    "resnet50", "regnety_016", "densenet121", "efficientnet_b0", "mobilenetv3_large_100", "convnext_tiny", "levit_128",
    "vit_small_patch16_224", "swin_tiny_patch4_window7_224", "maxvit_pico_rw_256", "mobilevit_s", "mixer_s16_224",
]  # fmt: skip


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


def torchvision_step(name: str, **options: object) -> Callable:
    import torch
    import torchvision

    model, images = torchvision.models.get_model(name, **options).eval(), torch.rand(1, 3, 224, 224)

    def predict() -> object:
        found = model(images)
        return (found["out"] if isinstance(found, dict) else found).numpy()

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


def diffusing(task: str) -> Callable:
    """Small models of Stable Diffusion's kind, with random weights."""
    import diffusers
    import torch

    if task == "decoding":
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
        decoder, latents = (
            diffusers.AutoencoderKL(block_out_channels=(32, 64, 128), **blocks),
            torch.randn(1, 4, 32, 32),
        )
        return torch.no_grad()(lambda: decoder.decode(latents).sample.numpy())
    down, up = ["CrossAttnDownBlock2D", "DownBlock2D"], ["UpBlock2D", "CrossAttnUpBlock2D"]
    sizes = {
        "block_out_channels": (128, 256),
        "layers_per_block": 1,
        "cross_attention_dim": 256,
        "attention_head_dim": 4,
    }
    unet = diffusers.UNet2DConditionModel(down_block_types=down, up_block_types=up, **sizes)
    noise, text = torch.randn(2, 4, 16, 16), torch.randn(2, 77, 256)
    scheduler, optimizer = diffusers.DDIMScheduler(), torch.optim.AdamW(unet.parameters(), lr=1e-5)

    def sample() -> object:
        scheduler.set_timesteps(3)
        latents = noise
        for t in scheduler.timesteps:
            latents = scheduler.step(unet(latents, t, text).sample, t, latents).prev_sample
        return latents.numpy()

    def step() -> float:
        optimizer.zero_grad()
        noisy = scheduler.add_noise(noise.flip(0), noise, t := torch.randint(1000, (2,)))
        (loss := torch.nn.functional.mse_loss(unet(noisy, t, text).sample, noise)).backward()
        optimizer.step()
        return loss.item()

    return step if task == "training" else torch.no_grad()(sample)


MINI_LM, BERT = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased"
DISTILBERT, CLASSIFIER = "distilbert/distilbert-base-uncased", "AutoModelForSequenceClassification"
GPT2, SMOL_LM, T5 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
CAUSAL, CLASSES = "AutoModelForCausalLM", {"task": "multiclass", "num_classes": 100}
job = functools.partial

# Each group has fresh processes, so that what one library has set up does not slow the next.
GROUPS: dict[str, dict[str, Callable[[], Callable]]] = {
    "timm, predicting 1 image": {name: job(timm_step, name, 1, False) for name in TIMM_MODELS},
    "timm, training on 4": {name: job(timm_step, name, 4, True) for name in TIMM_MODELS},
    "transformers, encoding": {
        "MiniLM, 1 × 16": job(encoding, MINI_LM, 1, 16),
        "MiniLM, 32 × 64": job(encoding, MINI_LM, 32, 64),
        "DistilBERT, 1 × 128": job(encoding, DISTILBERT, 1, 128),
        "BERT, 4 × 128": job(encoding, BERT, 4, 128),
        "DINOv2-small, 1 image": job(encoding, "facebook/dinov2-small", 1, 0),
    },
    "transformers, generating": {
        "DistilGPT2": job(generating, GPT2, "float32"),
        "DistilGPT2, 4 beams": job(generating, GPT2, "float32", num_beams=4),
        "T5-small": job(generating, T5, "float32"),
        "SmolLM2-135M": job(generating, SMOL_LM, "float32"),
        "SmolLM2-135M, sampling in bfloat16": job(generating, SMOL_LM, "bfloat16", do_sample=True, top_p=0.9),
    },
    "transformers, fine-tuning": {
        "DistilBERT, 8 × 64": job(fine_tuning, DISTILBERT, CLASSIFIER, 8, 64),
        "DistilGPT2, 2 × 128": job(fine_tuning, GPT2, CAUSAL, 2, 128),
        "SmolLM2-135M, 2 × 128": job(fine_tuning, SMOL_LM, CAUSAL, 2, 128),
        "SmolLM2-135M, 2 × 128, in bfloat16": job(fine_tuning, SMOL_LM, CAUSAL, 2, 128, "bfloat16"),
        "SmolLM2-135M, 2 × 128, with peft's LoRA": job(lora_step, SMOL_LM, 2, 128),
    },
    "Loading": {
        "timm's pretrained resnet50": job(timm_loading, "resnet50.a1_in1k"),
        "A .pt file of 100 MB": job(file_loading, True, False),
        "That file, into its model": job(file_loading, True, True),
        "The format from before 1.6, into its model": job(file_loading, False, True),
        "transformers' BERT": job(transformers_loading, BERT),
        "transformers' SmolLM2-135M": job(transformers_loading, SMOL_LM),
    },
    "sentence-transformers": {
        "MiniLM, encoding 1": job(sentence_step, 1, False),
        "MiniLM, encoding 128": job(sentence_step, 128, False),
        "MiniLM, training on 16 pairs": job(sentence_step, 32, True),
    },
    "diffusers": {
        "U-Net, 3 steps of DDIM": job(diffusing, "sampling"),
        "U-Net, training on 2": job(diffusing, "training"),
        "VAE, decoding 128 × 128": job(diffusing, "decoding"),
    },
    "torchvision": {
        **{f"{name}, 1 image": job(torchvision_step, name) for name in ("resnet50", "mobilenet_v3_large", "swin_t")},
        "LR-ASPP, 1 image": job(torchvision_step, "lraspp_mobilenet_v3_large", weights_backbone=None),
        "v2 transforms, 8 uint8 tensors": job(torchvision_augmenting, True),
        "v2 transforms, 8 PIL images": job(torchvision_augmenting, False),
    },
    "einops": {"Attention on patches": einops_step},
    "torchmetrics": {
        "Accuracy, F1 and confusion, 256 × 100": job(
            metric_step, "Accuracy F1Score ConfusionMatrix", (256, 100), **CLASSES
        ),
        "AUROC, 256 × 100": job(metric_step, "AUROC", (256, 100), **CLASSES),
        "Average precision of 100,000": job(metric_step, "AveragePrecision", (100_000,), task="binary"),
        "SSIM of 8 images": job(metric_step, "StructuralSimilarityIndexMeasure", (8, 3, 128, 128)),
    },
    "torchdiffeq": {
        "rk4, 20 × 2": job(ode_step, 20, 2, 50, "rk4"),
        "dopri5, 20 × 2": job(ode_step, 20, 2, 50, "dopri5"),
        "dopri5, 256 × 64": job(ode_step, 256, 64, 256, "dopri5"),
        "dopri5 with the adjoint, 256 × 64": job(ode_step, 256, 64, 256, "dopri5", True),
    },
}
# In each side's process: the function that is being timed.
_current: list[Callable] = []


def _start(aliased: bool) -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if aliased:
        import autodiff

        autodiff.as_torch(quiet=True)
    else:  # torchvision's compiled ops need another build of PyTorch
        sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")


def _prepare(group: str, name: str) -> None:
    import torch

    _current.clear()
    gc.collect()
    torch.manual_seed(0)
    _current.append(GROUPS[group][name]())
    _current[0]()


def _measure(seconds: float) -> float:
    """The median time of at least two calls."""
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        _current[0]()
        times.append(time.perf_counter() - start)
    time.sleep(0.02)  # until this library's idle threads have stopped spinning
    return statistics.median(times)


def race(group: str, names: list[str], seconds: float, rounds: int) -> Iterator[tuple[str, float, float]]:
    """Each job's name, with the best of its rounds under the alias, and on PyTorch."""
    with _process("autodiff") as aliased, _process("torch", **KEEP_MEMORY) as real:
        for starting in aliased.submit(_start, True), real.submit(_start, False):
            starting.result()
        for name in names:
            for preparing in [side.submit(_prepare, group, name) for side in (aliased, real)]:
                preparing.result()
            turns = [side.submit(_measure, seconds).result() for side in (aliased, real) * rounds]
            yield name, min(turns[::2]), min(turns[1::2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='only the jobs whose "group: name" matches')
    parser.add_argument("--seconds", type=float, default=0.4, help="for each job, side and round")
    parser.add_argument("--rounds", type=int, default=2)
    args, summary = parser.parse_args(), []
    print("| Group | Job | tapegrad, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|---|")
    for group, jobs in GROUPS.items():
        names, ratios = [name for name in jobs if re.search(args.pattern, f"{group}: {name}")], []
        for name, ours, theirs in race(group, names, args.seconds, args.rounds) if names else ():
            times = " | ".join(f"{float(f'{seconds * 1e3:.3g}'):,g}" for seconds in (ours, theirs))
            print(f"| {'' if ratios else group} | {name} | {times} | {theirs / ours:.2f}× |", flush=True)
            ratios.append(theirs / ours)
        if ratios:
            speed_ups = " | ".join(f"{pick(ratios):.2f}×" for pick in (statistics.geometric_mean, min, max))
            summary.append(f"| {group} | {len(ratios)} | {speed_ups} |")
    print("\n| Group | Jobs | Geometric mean | Lowest | Highest |\n|---|---|---|---|---|", *summary, sep="\n")


if __name__ == "__main__":
    main()
