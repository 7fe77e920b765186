"""A small convolutional network on handwritten digits, with a loader, a schedule and a checkpoint."""

import tempfile
from pathlib import Path

from sklearn.datasets import load_digits

import autodiff as torch
import nn
import nn.functional as F
import optim
from nn.data import DataLoader, TensorDataset, random_split

EPOCHS = 5
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self, num_classes: int = 10) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, kernel_size=3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.ReLU(inplace=True),
            nn.Conv2d(16, 32, kernel_size=3, padding=1),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        )
        self.dropout = nn.Dropout(0.25)
        self.fc1 = nn.Linear(32 * 4 * 4, 64)
        self.fc2 = nn.Linear(64, num_classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.features(x)
        x = x.view(x.size(0), -1)
        return self.fc2(self.dropout(F.relu(self.fc1(x))))


def train(model: nn.Module, loader: DataLoader, criterion: nn.Module, optimizer: optim.Optimizer) -> float:
    model.train()
    running_loss = 0.0
    for images, labels in loader:
        images, labels = images.to(device, non_blocking=True), labels.to(device)
        optimizer.zero_grad()
        loss = criterion(model(images), labels)
        loss.backward()
        optimizer.step()
        running_loss += loss.item() * images.size(0)
    return running_loss / len(loader.dataset)


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    correct = 0
    for images, labels in loader:
        _, predicted = torch.max(model(images.to(device)), dim=1)
        correct += predicted.eq(labels.to(device).view_as(predicted)).sum().item()
    return correct / len(loader.dataset)


def main() -> dict[str, float]:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.from_numpy(digits.images).float().unsqueeze(1) / 16
    dataset = TensorDataset(images, torch.tensor(digits.target, dtype=torch.long))
    train_set, valid_set = random_split(dataset, [0.8, 0.2], generator=torch.Generator().manual_seed(42))
    train_loader = DataLoader(train_set, batch_size=32, shuffle=True, drop_last=True)
    valid_loader = DataLoader(valid_set, batch_size=256)

    model = Net().to(device)
    print(f"{sum(p.numel() for p in model.parameters() if p.requires_grad):,} parameters")
    criterion = nn.CrossEntropyLoss(label_smoothing=0.05)
    optimizer = optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4, nesterov=True)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)

    with tempfile.TemporaryDirectory() as folder:
        path, best = Path(folder) / "best.pt", 0.0
        for epoch in range(1, EPOCHS + 1):
            loss = train(model, train_loader, criterion, optimizer)
            accuracy = evaluate(model, valid_loader)
            print(f"epoch {epoch}: lr {scheduler.get_last_lr()[0]:.4f}, loss {loss:.3f}, accuracy {accuracy:.1%}")
            scheduler.step()
            if accuracy > best:
                best = accuracy
                checkpoint = {
                    "epoch": epoch,
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "scheduler": scheduler.state_dict(),
                }
                torch.save(checkpoint, path)
        checkpoint = torch.load(path, map_location=device, weights_only=True)

    # Everything that a later run needs in order to carry on.
    model = Net().to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    scheduler.load_state_dict(checkpoint["scheduler"])
    restored = evaluate(model, valid_loader)
    print(f"restored epoch {checkpoint['epoch']}: accuracy {restored:.1%}")
    return {"best_accuracy": best, "restored_accuracy": restored, "momentum": optimizer.param_groups[0]["momentum"]}


if __name__ == "__main__":
    main()
