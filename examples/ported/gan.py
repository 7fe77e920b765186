"""A generative adversarial network that learns to draw points from a ring."""

import copy
import math

import autodiff as torch
import nn
import nn.functional as F
import optim
from nn.data import DataLoader, TensorDataset

LATENT, EPOCHS, RADIUS = 8, 60, 2.0
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def mlp(inputs: int, outputs: int, width: int = 64) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2, inplace=True),
        nn.Linear(width, outputs),
    )


def init_weights(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.kaiming_normal_(module.weight.data, a=0.2, nonlinearity="leaky_relu")
        module.bias.data.fill_(0)


def gradient_penalty(scores: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """The squared slope of the discriminator at real points, which keeps the game from circling."""
    (slopes,) = torch.autograd.grad(
        outputs=scores, inputs=points, grad_outputs=torch.ones_like(scores), create_graph=True, only_inputs=True
    )
    return slopes.pow(2).sum(dim=1).mean()


def measure(generator: nn.Module, noise: torch.Tensor) -> tuple[float, float]:
    """The mean distance of the samples from the ring, and the share in the emptiest of its eight sectors."""
    with torch.no_grad():
        points = generator(noise).cpu()
    sectors = torch.histc(torch.atan2(points[:, 1], points[:, 0]), bins=8, min=-math.pi, max=math.pi)
    return (points.norm(p=2, dim=1) - RADIUS).abs().mean().item(), float(sectors.min() / len(points))


def main() -> dict[str, float]:
    torch.manual_seed(0)
    angles = torch.empty(4096).uniform_(0, 2 * math.pi)
    ring = RADIUS * torch.stack([angles.cos(), angles.sin()], dim=1)
    loader = DataLoader(TensorDataset(ring + 0.05 * torch.randn_like(ring)), batch_size=128, shuffle=True)

    generator = mlp(LATENT, 2).to(device).apply(init_weights)
    discriminator = mlp(2, 1).to(device).apply(init_weights)
    average = copy.deepcopy(generator).eval().requires_grad_(False)
    optimizer_g = optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
    optimizer_d = optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.5, 0.999))
    criterion = nn.BCEWithLogitsLoss()
    fixed_noise = torch.randn(2000, LATENT, device=device)
    first_distance, _ = measure(average, fixed_noise)

    for epoch in range(1, EPOCHS + 1):
        for (real,) in loader:
            real = real.to(device).requires_grad_(True)
            fake = generator(torch.randn(real.size(0), LATENT, device=device))
            labels = torch.full((real.size(0),), 1.0, dtype=torch.float, device=device)

            discriminator.zero_grad()
            real_scores = discriminator(real).view(-1)
            loss_real = criterion(real_scores, labels) + 0.02 * gradient_penalty(real_scores, real)
            loss_real.backward()
            labels.fill_(0.0)
            loss_fake = criterion(discriminator(fake.detach()).view(-1), labels)
            loss_fake.backward()
            optimizer_d.step()

            generator.zero_grad()
            loss_g = F.softplus(-discriminator(fake)).mean()
            loss_g.backward()
            optimizer_g.step()

            for slow, fast in zip(average.parameters(), generator.parameters(), strict=True):
                slow.data.mul_(0.98).add_(fast.data, alpha=0.02)

        if epoch % 10 == 0:
            distance, emptiest = measure(average, fixed_noise)
            print(f"epoch {epoch}: D {loss_real + loss_fake:.3f}, G {loss_g:.3f}, distance from ring {distance:.3f}")
    return {"first_distance": first_distance, "last_distance": distance, "emptiest_sector": emptiest}


if __name__ == "__main__":
    main()
