"""What autocast costs in accuracy, on the two examples, and what it saves of a transformer's memory."""

import argparse
import importlib
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[1] / "examples"
VOCABULARY, WIDTH, HEADS, DEPTH, BATCH, LENGTH = 2000, 256, 8, 6, 32, 256


def output_of(*words):
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, check=True).stdout


def compare(title, pattern, seeds, example, *words):
    """Run an example in both precisions from the same seeds, and show the score that `pattern` finds in its output."""
    with tempfile.TemporaryDirectory() as folder:
        for precision, flags in ("float32", []), ("bfloat16", ["--bfloat16"]):
            command = EXAMPLES / example, *words, *flags, "--out", Path(folder, "model")
            scores = [re.findall(pattern, output_of(*command, "--seed", seed))[-1] for seed in range(seeds)]
            print(f"{title}, {precision}: {statistics.mean(map(float, scores)):.3f} ({', '.join(scores)})", flush=True)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def train_transformer(library, precision):
    """Print this process's peak memory before it has a model, and after three steps."""
    lib, rng = importlib.import_module(library), np.random.default_rng(0)
    nn, before = lib.nn, peak_megabytes()
    options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
    blocks = [nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(DEPTH)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
    optimizer = lib.optim.AdamW(model.parameters())
    for x, y in lib.tensor(rng.integers(VOCABULARY, size=(3, 2, BATCH, LENGTH))):
        optimizer.zero_grad()
        with lib.autocast("cpu", enabled=precision == "bfloat16"):
            loss = nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
        loss.backward()
        optimizer.step()
    print(before, peak_megabytes())


def memory(library):
    """Each run is a process of its own. The second of two counts, since the first may compile kernels."""
    peaks = []
    for precision in "float32", "bfloat16":
        runs = [output_of(__file__, "--child", library, precision) for _ in range(2 if library == "autodiff" else 1)]
        before, peak = map(float, runs[-1].split())
        peaks.append(peak)
        print(f"{library}, {precision}: a peak of {peak:.0f} MB, of which {before:.0f} before the model", flush=True)
    print(f"{library}: autocast lowers the peak by {1 - peaks[1] / peaks[0]:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="any of memory, memory-torch, text and images (default: all)")
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST (default: the digits)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        train_transformer(*args.child)
        return
    images = ("Fashion-MNIST", args.fashion) if args.fashion else ("Digits",)
    parts = {
        "memory": lambda: memory("autodiff"),
        "memory-torch": lambda: memory("torch"),
        "text": lambda: compare("Bits per character", r"([\d.]+) bits", args.seeds, "model_text.py"),
        "images": lambda: compare(f"{images[0]}, %", r"([\d.]+)%", args.seeds, "classify_images.py", *images[1:]),
    }
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"expected parts among {list(parts)}, got {sorted(unknown)}")
    for name in args.parts or parts:
        parts[name]()


if __name__ == "__main__":
    main()
