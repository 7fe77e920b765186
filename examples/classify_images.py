"""Train a CNN on scikit-learn's digits, or on Fashion-MNIST from a folder, and save it."""

import argparse
import sys
from pathlib import Path

from tqdm.auto import tqdm

import autodiff as ad
import nn
import optim
from nn.data import DataLoader, TensorDataset


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,797 images of 8×8, of which a random quarter is held out."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = ad.tensor(data.images[:, None] / 16, ad.float32), ad.tensor(data.target)
    train, test = ad.randperm(len(labels)).split(len(labels) * 3 // 4)
    return TensorDataset(images[train], labels[train]), TensorDataset(images[test], labels[test])


def fashion_mnist(folder: Path) -> tuple[TensorDataset, TensorDataset]:
    """60,000 training and 10,000 test images of 28×28."""
    parts = (nn.data.datasets.FashionMNIST(folder, train) for train in (True, False))
    train, test = (TensorDataset(part.data[:, None] / 255, part.targets) for part in parts)
    return train, test


def small_vgg(side: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    features = block(1, 32), block(32, 32), nn.MaxPool2d(2), block(32, 64), block(64, 64), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(64 * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, 10))


@ad.no_grad()
def accuracy(model: nn.Module, data: TensorDataset, device: str) -> float:
    model.eval()
    batches = DataLoader(data, batch_size=256)
    return sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in batches) / len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds Fashion-MNIST's four IDX files (default: digits)")
    parser.add_argument("--epochs", type=int, help="default: 15 on digits, 3 on Fashion-MNIST")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--bfloat16", action="store_true", help="train and score under autocast")
    parser.add_argument("--out", type=Path, default=Path("runs/cnn.safetensors"))
    args = parser.parse_args()
    if args.epochs is not None and args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if args.out.is_dir():
        parser.error(f"--out must name a file, but {args.out} is a folder")
    epochs = args.epochs or (3 if args.folder else 15)

    ad.manual_seed(args.seed)
    try:
        train, test = fashion_mnist(args.folder) if args.folder else digits()
        args.out.parent.mkdir(parents=True, exist_ok=True)
        precision = ad.autocast(args.device, ad.bfloat16, enabled=args.bfloat16)
        model = small_vgg(train[0][0].shape[-1]).to(args.device)
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    loader = DataLoader(train, batch_size=64, shuffle=True)
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))

    with tqdm(total=epochs * len(loader), desc="CNN", unit="step") as bar:
        for _ in range(epochs):
            for images, labels in loader:
                optimizer.zero_grad()
                with precision:
                    loss = nn.functional.cross_entropy(model(images.to(args.device)), labels.to(args.device))
                loss.backward()
                optimizer.step()
                schedule.step()
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update()

    ad.save(model.state_dict(), args.out)
    with precision:
        score = accuracy(model, test, args.device)
    print(f"Accuracy on {len(test)} held-out images: {score:.2%}. Saved {args.out}")


if __name__ == "__main__":
    main()
