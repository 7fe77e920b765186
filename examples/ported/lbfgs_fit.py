"""A damped oscillation fitted to noisy measurements by L-BFGS, with error bars from the Hessian."""

import numpy as np

import autodiff as torch
import nn
import nn.functional as F
import optim

TRUTH = {"amplitude": 2.0, "decay": 0.3, "frequency": 3.0, "phase": 0.5}
NOISE = 0.05


def oscillation(
    t: torch.Tensor, amplitude: torch.Tensor, decay: torch.Tensor, frequency: torch.Tensor, phase: torch.Tensor
) -> torch.Tensor:
    return amplitude * torch.exp(-decay * t) * torch.cos(frequency * t + phase)


class Oscillator(nn.Module):
    def __init__(self, **guesses: float) -> None:
        super().__init__()
        for name, guess in guesses.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(guess)))

    def forward(self, t: torch.Tensor) -> torch.Tensor:
        return oscillation(t, self.amplitude, self.decay, self.frequency, self.phase)


def main() -> dict[str, float]:
    t = torch.linspace(0, 8, steps=200, dtype=torch.float64)
    y = oscillation(t, *t.new_tensor(list(TRUTH.values())))
    y += torch.from_numpy(np.random.default_rng(0).normal(scale=NOISE, size=len(t)))

    model = Oscillator(amplitude=1.0, decay=0.5, frequency=2.8, phase=0.0).double()
    optimizer = optim.LBFGS(model.parameters(), lr=1, max_iter=5, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(model(t), y)
        loss.backward()
        return loss

    results = {}
    for step in range(8):
        loss = optimizer.step(closure)
        results[f"loss_{step}"] = loss.item()
        print(f"step {step}: loss {loss:.6f}")

    def negative_log_likelihood(values: torch.Tensor) -> torch.Tensor:
        return torch.sum((oscillation(t, *values) - y) ** 2) / (2 * NOISE**2)

    fitted = nn.utils.parameters_to_vector(model.parameters()).detach()
    hessian = torch.autograd.functional.hessian(negative_log_likelihood, fitted)
    errors = torch.linalg.inv(hessian).diag().sqrt()
    for (name, parameter), error in zip(model.named_parameters(), errors.tolist(), strict=True):
        print(f"{name:>10} = {parameter.item():.3f} ± {error:.3f} (truly {TRUTH[name]})")
        results[name], results[f"{name}_error"] = parameter.item(), error
    return results


if __name__ == "__main__":
    main()
