"""Fine-tune a small language model on a text file with LoRA; print a sample and save the adapter.

This is an ordinary PyTorch program. Run it with `tapegrad examples/finetune_lora.py TEXT`, after installing
transformers and peft.
"""

import argparse
import math
import sys
import unicodedata
from pathlib import Path

import peft
import torch
import transformers
from tqdm.auto import trange

LEAST_TOKENS = 100


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with plain line ends and composed accents, which are what the model has seen most."""
    advice = "save it as plain UTF-8 text, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = path.read_text(encoding=encoding or "utf-8").removeprefix("\ufeff")
    except (OSError, LookupError) as error:
        sys.exit(f"error: {error}")
    except UnicodeError as error:
        sys.exit(f"error: cannot read {path} ({error}): {advice}")
    if "\0" in text:
        sys.exit(f"error: {path} has zero bytes, as UTF-16 and binary files do: {advice}")
    return unicodedata.normalize("NFC", text).strip()


@torch.no_grad()
def perplexity(model: torch.nn.Module, tokens: torch.Tensor, window: int) -> float:
    """Over all the tokens but the first. Neighbouring windows share one, so each is predicted once."""
    model.eval()
    pieces = [tokens[None, start : start + window] for start in range(0, len(tokens) - 1, window - 1)]
    total = sum(model(input_ids=piece, labels=piece).loss.item() * (piece.numel() - 1) for piece in pieces)
    return math.exp(total / (len(tokens) - 1))


def train(model: torch.nn.Module, tokens: torch.Tensor, window: int, args: argparse.Namespace) -> None:
    """Steps on random windows of the text."""
    adapter = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapter, lr=args.lr)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    for _ in (bar := trange(args.steps, desc="LoRA", unit="step")):
        batch = tokens[torch.randint(len(tokens) - window + 1, (args.batch, 1)) + torch.arange(window)]
        loss = model(input_ids=batch, labels=batch).loss
        if not loss.isfinite():
            sys.exit(f"error: the loss is {loss.item()}, so nothing is saved; try an --lr below {args.lr}")
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(adapter, 1.0)
        optimizer.step()
        schedule.step()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("file", type=Path, help="plain text; its last tenth is held out")
    parser.add_argument("--encoding", help="the file's, if that is not UTF-8")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=100, help="of the optimizer")
    parser.add_argument("--batch", type=int, default=4, help="windows in a step")
    parser.add_argument("--window", type=int, default=128, help="tokens in a window")
    parser.add_argument("--rank", type=int, default=8, help="of the matrices that LoRA adds")
    parser.add_argument("--lr", type=float, default=5e-4, help="the highest learning rate")
    parser.add_argument("--prompt", help="the start of the sample, if not that of the held-out text")
    parser.add_argument("--seed", type=int, default=0, help="of every random draw")
    parser.add_argument("--out", type=Path, default=Path("runs/lora"), help="the folder for the adapter")
    parser.add_argument("--overwrite", action="store_true", help="write to that folder even if it holds files")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.rank, args.window - 1) < 1 or not 0 < args.lr < math.inf:
        parser.error("--steps, --batch, --rank and --lr must be above 0, and --window above 1")
    if args.out.is_dir() and any(args.out.iterdir()) and not args.overwrite:
        parser.error(f"{args.out} holds files: choose another --out, or pass --overwrite")
    return args


def main() -> None:
    args = arguments()
    text = read_text(args.file, args.encoding)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < LEAST_TOKENS:
        sys.exit(f"error: {args.file} has {len(tokens)} tokens; training needs at least {LEAST_TOKENS}")
    # A long text is scored on a part of its last tenth, so that scoring takes less time than training.
    seen, held_out = tokens[: -(len(tokens) // 10)], tokens[-(len(tokens) // 10) :][:4096]
    context = getattr(model.config, "max_position_embeddings", math.inf)
    window = min(args.window, len(seen), context)

    torch.manual_seed(args.seed)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    before = perplexity(model, held_out, window)
    train(model, seen, window, args)
    model.save_pretrained(args.out)
    after = perplexity(model, held_out, window)

    prompt = torch.tensor(tokenizer(args.prompt).input_ids) if args.prompt else held_out[:8]
    prompt = prompt[None, -min(len(prompt), context - 1) :]
    options = {"do_sample": True, "temperature": 0.7, "max_new_tokens": min(60, context - prompt.numel())}
    sample = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
    sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may lack some of the text's characters
    print(tokenizer.decode(sample[0], skip_special_tokens=True))
    print(f"\nHeld-out perplexity: {before:.2f} before, {after:.2f} after, of {len(tokens)} tokens. Saved {args.out}")
    if after > before:
        print("The adapter predicts unseen text worse than the plain model: try fewer --steps, or more text.")


if __name__ == "__main__":
    main()
