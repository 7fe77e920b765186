"""Recommendation, control and chemistry."""

import math

from hand_written import F, nn, torch


class Recommender(nn.Module):
    """Whether a user clicks: from numbers, categories and a history of items, and the products of all their pairs."""

    def __init__(self, items, fields, dim):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(items, dim) for _ in range(fields))
        self.history = nn.EmbeddingBag(items, dim, mode="mean")
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, dim), nn.ReLU())
        self.register_buffer("pairs", torch.triu_indices(fields + 2, fields + 2, 1))
        self.top = nn.Sequential(nn.Linear(dim + self.pairs.size(1), 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, numbers, categories, history, clicked):
        x = self.bottom(torch.log1p(numbers.abs()))
        looked_up = [table(categories[:, i]) for i, table in enumerate(self.tables)]
        features = torch.stack([x, self.history(history), *looked_up], dim=1)
        products = torch.bmm(features, features.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return F.binary_cross_entropy_with_logits(self.top(torch.cat([x, products], dim=1)).squeeze(1), clicked)


class Rollout(nn.Module):
    """An actor and a critic balance poles on carts, and learn from generalised advantages. `noise` is Gumbel's."""

    def __init__(self, width):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(4, width), nn.Linear(width, width)
        self.actor, self.critic = nn.Linear(width, 2), nn.Linear(width, 1)

    @staticmethod
    def move(state, action):
        x, speed, angle, spin = state.unbind(-1)
        push = (action.float() * 20 - 10 + 0.05 * spin**2 * angle.sin()) / 1.1
        torque = (9.8 * angle.sin() - angle.cos() * push) / (2 / 3 - 0.045 * angle.cos() ** 2)
        state = state + 0.02 * torch.stack([speed, push - 0.045 * torque * angle.cos(), spin, torque], dim=-1)
        return state, (x.abs() > 2.4) | (angle.abs() > 0.21)

    def forward(self, start, noise):
        state, chosen, values, entropies = start, [], [], []
        alive = torch.zeros(noise.shape[:2])
        for t in range(len(noise)):
            hidden = torch.tanh(self.fc2(torch.tanh(self.fc1(state))))
            logits = F.log_softmax(self.actor(hidden), dim=-1)
            action = (logits + noise[t]).argmax(dim=-1)
            chosen.append(logits.gather(1, action.unsqueeze(1)).squeeze(1))
            entropies.append(-(logits.exp() * logits).sum(-1))
            values.append(self.critic(hidden).squeeze(-1))
            state, done = self.move(state, action)
            state = torch.where(done.unsqueeze(1), start, state)
            alive[t] = 1.0 - done.float()
        values = torch.stack(values)
        with torch.no_grad():
            advantages, running = torch.zeros_like(values), 0
            for t in reversed(range(len(noise) - 1)):
                surprise = alive[t] * (1 + 0.99 * values[t + 1]) - values[t]
                advantages[t] = running = surprise + 0.94 * alive[t] * running
        weights = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        misjudged = F.smooth_l1_loss(values, advantages + values.detach())
        return misjudged - (torch.stack(chosen) * weights).mean() - 0.01 * torch.stack(entropies).mean()


class Molecules(nn.Module):
    """The energies of molecules of any sizes, by filters of the distances between atoms that lie near each other."""

    def __init__(self, dim, depth):
        super().__init__()
        self.embed, self.out = nn.Embedding(10, dim), nn.Linear(dim, 1)
        self.filters = nn.ModuleList(nn.Linear(20, dim) for _ in range(depth))
        self.sends = nn.ModuleList(nn.Linear(dim, dim, bias=False) for _ in range(depth))
        self.updates = nn.ModuleList(nn.Linear(dim, dim) for _ in range(depth))
        self.register_buffer("centres", torch.linspace(0, 2, 20))

    def forward(self, elements, positions, sizes, energies):
        molecule = torch.repeat_interleave(torch.arange(len(sizes)), sizes)
        squares = (positions[:, None] - positions[None]).pow(2).sum(-1)
        near = (squares < 4) & (molecule[:, None] == molecule) & ~torch.eye(len(molecule), dtype=torch.bool)
        source, target = near.nonzero(as_tuple=True)
        distances = (positions[source] - positions[target]).norm(dim=-1, keepdim=True)
        basis, fade = torch.exp(-10 * (distances - self.centres) ** 2), 0.5 * (torch.cos(distances * math.pi / 2) + 1)
        x = self.embed(elements)
        for make_filter, send, update in zip(self.filters, self.sends, self.updates, strict=True):
            messages = send(x).index_select(0, source) * (make_filter(basis) * fade)
            summed = torch.zeros_like(x).scatter_add_(0, target.unsqueeze(-1).expand_as(messages), messages)
            x = x + F.softplus(update(summed)) - math.log(2)
        return F.l1_loss(x.new_zeros(len(sizes)).index_add(0, molecule, self.out(x).squeeze(-1).float()), energies)
