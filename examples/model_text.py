"""Train a character LSTM on Python's own documentation, or on any text file; print a sample and save the model."""

import argparse
import math
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

from tqdm.auto import trange

import autodiff as ad
import nn
import optim

WINDOW, BATCH = 64, 32
LEAST_CHARACTERS = 20 * WINDOW


class CharModel(nn.Module):
    def __init__(self, vocabulary: int, width: int = 256) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 64)
        self.lstm = nn.LSTM(64, width)
        self.out = nn.Linear(width, vocabulary)

    def forward(self, tokens: ad.Tensor, state: tuple | None = None) -> tuple[ad.Tensor, tuple]:
        """(T, B) characters give (T, B, vocabulary) logits for the next ones, and the state after them."""
        hidden, after = self.lstm(self.embed(tokens), state)
        return self.out(hidden), after


def loss_on(model: CharModel, tokens: ad.Tensor, windows: int) -> ad.Tensor:
    """The mean loss on random windows of the text."""
    batch = tokens[ad.arange(WINDOW + 1)[:, None] + ad.randint(len(tokens) - WINDOW, (windows,))]
    logits, _ = model(batch[:-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[1:].flatten())


@ad.no_grad()
def sample(model: CharModel, prompt: ad.Tensor, length: int, temperature: float = 0.7) -> list[int]:
    tokens, state, found = prompt[:, None], None, prompt.tolist()
    for _ in range(length):
        logits, state = model(tokens, state)
        tokens = ad.multinomial((logits[-1] / temperature).softmax(-1), 1)
        found.append(tokens.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: the topics of pydoc)")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bfloat16", action="store_true", help="train and score under autocast")
    parser.add_argument("--out", type=Path, default=Path("runs/lstm.safetensors"))
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if args.out.is_dir() or (args.file and args.out.resolve() == args.file.resolve()):
        parser.error(f"--out must name a file for the model, but {args.out} is a folder or the text itself")

    try:
        text = args.file.read_text(encoding="utf-8-sig") if args.file else "\n".join(topics.values())
        args.out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error}")
    except UnicodeDecodeError as error:
        sys.exit(f"error: {args.file} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8")
    text = unicodedata.normalize("NFC", text)
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack some of the text's characters
    if len(text) < LEAST_CHARACTERS:
        sys.exit(f"error: {args.file} has {len(text)} characters; training needs at least {LEAST_CHARACTERS}")

    ad.manual_seed(args.seed)
    characters = sorted(set(text))
    numbers = {character: number for number, character in enumerate(characters)}
    tokens = ad.tensor([numbers[character] for character in text])
    train, test = tokens.split(len(tokens) * 9 // 10)
    model = CharModel(len(characters))
    optimizer = optim.Adam(model.parameters(), lr=5e-3)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    precision = ad.autocast("cpu", ad.bfloat16, enabled=args.bfloat16)

    for _ in (bar := trange(args.steps, desc="LSTM", unit="step")):
        optimizer.zero_grad()
        with precision:
            loss = loss_on(model, train, BATCH)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)

    ad.save({"characters": "".join(characters), "model": model.state_dict()}, args.out)
    print("".join(characters[number] for number in sample(model, train[:16], 400)))
    with ad.no_grad(), precision:
        bits = loss_on(model, test, 256).item() / math.log(2)
    print(f"\nHeld-out loss: {bits:.3f} bits per character. Saved {args.out}")


if __name__ == "__main__":
    main()
