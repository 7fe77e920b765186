"""An actor and a critic that learn to balance a pole on a cart."""

import numpy as np

import autodiff as torch
import nn
import nn.functional as F
import optim
from autodiff.distributions import Categorical

CARTS, HORIZON, UPDATES, GAMMA = 16, 100, 40, 0.97


class CartPoles:
    """Several carts at once. A state is the position, the speed, the pole's angle and its rate of turn."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.state = rng.uniform(-0.05, 0.05, size=(CARTS, 4))
        self.upright = np.ones(CARTS, dtype=bool)

    def step(self, actions: np.ndarray) -> None:
        _, speed, angle, turn = self.state.T
        push = (np.where(actions == 1, 10.0, -10.0) + 0.05 * turn**2 * np.sin(angle)) / 1.1
        spin = (9.8 * np.sin(angle) - push * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
        rates = np.stack([speed, push - spin * np.cos(angle) / 22, turn, spin], axis=1)
        self.state = self.state + 0.02 * rates * self.upright[:, None]
        self.upright = (np.abs(self.state[:, 0]) < 2.4) & (np.abs(self.state[:, 2]) < 0.21)


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Linear(4, 64)
        self.actor = nn.Linear(64, 2)
        self.critic = nn.Linear(64, 1)
        nn.init.orthogonal_(self.body.weight, gain=nn.init.calculate_gain("tanh"))
        nn.init.orthogonal_(self.actor.weight, gain=0.01)

    def forward(self, state: torch.Tensor) -> tuple[Categorical, torch.Tensor]:
        hidden = torch.tanh(self.body(state))
        return Categorical(F.softmax(self.actor(hidden), dim=-1)), self.critic(hidden).squeeze(-1)


def play(model: ActorCritic, carts: CartPoles) -> list[torch.Tensor]:
    """The log-probabilities, entropies, values and rewards of one episode, each (steps, CARTS)."""
    steps = []
    while carts.upright.any() and len(steps) < HORIZON:
        policy, value = model(torch.as_tensor(carts.state, dtype=torch.float32))
        action = policy.sample()
        steps.append((policy.log_prob(action), policy.entropy(), value, torch.FloatTensor(carts.upright * 1.0)))
        carts.step(action.cpu().numpy())
    return [torch.stack(column) for column in zip(*steps, strict=True)]


def main() -> dict[str, float]:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    model = ActorCritic()
    optimizer = optim.Adam(model.parameters(), lr=1e-2, eps=1e-5)

    lengths = []
    for update in range(1, UPDATES + 1):
        log_probs, entropies, values, rewards = play(model, CartPoles(rng))
        returns, future = torch.zeros_like(rewards), 0
        for t in reversed(range(len(rewards))):
            returns[t] = future = (1 - GAMMA) * rewards[t] + GAMMA * future

        playing = rewards > 0
        advantages = (returns - values.detach())[playing]
        advantages = (advantages - advantages.mean()) / (advantages.std() + torch.finfo(torch.float32).eps)
        loss = -(log_probs[playing] * advantages).mean() - 0.01 * entropies.masked_select(playing).mean()
        loss += 0.5 * F.smooth_l1_loss(values[playing], returns[playing])

        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

        lengths.append(rewards.sum(0).mean().item())
        if update % 10 == 0:
            print(f"update {update}: the pole stays up for {np.mean(lengths[-10:]):.1f} of {HORIZON} steps")
    return {"first_length": lengths[0], "last_length": np.mean(lengths[-5:])}


if __name__ == "__main__":
    main()
