"""Sequences of tokens."""

import math

from hand_written import F, nn, torch


class Experts(nn.Module):
    """Each token goes to the two experts that a router likes best, so their batches have new sizes in every step."""

    def __init__(self, dim, count):
        super().__init__()
        self.router = nn.Linear(dim, count, bias=False)
        self.ups = nn.ModuleList(nn.Linear(dim, 2 * dim) for _ in range(count))
        self.downs = nn.ModuleList(nn.Linear(2 * dim, dim) for _ in range(count))

    def forward(self, x):
        tokens = x.view(-1, x.shape[-1])
        chances = F.softmax(self.router(tokens), dim=-1)
        weights, chosen = torch.topk(chances, 2, dim=-1)
        weights = weights / weights.sum(dim=-1, keepdim=True)
        routes = F.one_hot(chosen, len(self.ups)).permute(2, 1, 0)
        out = torch.zeros_like(tokens)
        for route, up, down in zip(routes, self.ups, self.downs, strict=True):
            rank, rows = torch.where(route)
            out.index_add_(0, rows, (down(F.gelu(up(tokens[rows]))) * weights[rows, rank, None]).to(out.dtype))
        imbalance = (routes.float().mean((1, 2)) * chances.mean(0)).sum()
        return out.view_as(x), imbalance


class Attention(nn.Module):
    """Causal attention in einsums. Given a cache, it writes its keys and values there from position `start` on."""

    def __init__(self, dim, heads):
        super().__init__()
        self.heads, self.qkv, self.proj = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x, cache=None, start=0):
        b, t, c = x.shape
        q, k, v = (part.view(b, t, self.heads, -1) for part in self.qkv(x).split(c, dim=2))
        if cache is not None:
            cache[0][:, start : start + t] = k
            cache[1][:, start : start + t] = v
            k, v = cache[0][:, : start + t], cache[1][:, : start + t]
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(-1))
        if t > 1:
            scores = scores.masked_fill(torch.tril(torch.ones(t, start + t), start) == 0, float("-inf"))
        return self.proj(torch.einsum("bhqk,bkhd->bqhd", scores.softmax(dim=-1), v).reshape(b, t, c))


class MixtureOfExperts(nn.Module):
    def __init__(self, words, dim, depth, experts):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, dim), nn.Linear(dim, words)
        self.attentions = nn.ModuleList(Attention(dim, 4) for _ in range(depth))
        self.mixtures = nn.ModuleList(Experts(dim, experts) for _ in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2 * depth))

    def forward(self, tokens):
        x, penalty = self.embed(tokens[:, :-1]), 0
        for i, (attention, mixture) in enumerate(zip(self.attentions, self.mixtures, strict=True)):
            x = x + attention(self.norms[2 * i](x))
            mixed, imbalance = mixture(self.norms[2 * i + 1](x))
            x, penalty = x + mixed, penalty + imbalance
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].reshape(-1)) + 0.01 * penalty


class CachedDecoder(nn.Module):
    """Continues prompts greedily, from the head of each distribution, with keys and values in a cache of fixed size."""

    def __init__(self, words, dim, depth, steps):
        super().__init__()
        self.steps, self.embed, self.places = steps, nn.Embedding(words, dim), nn.Embedding(128, dim)
        self.attentions = nn.ModuleList(Attention(dim, dim // 64) for _ in range(depth))
        self.ups = nn.ModuleList(nn.Linear(dim, 4 * dim) for _ in range(depth))
        self.downs = nn.ModuleList(nn.Linear(4 * dim, dim) for _ in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2 * depth + 1))

    def forward(self, tokens):
        shape = len(tokens), 128, self.attentions[0].heads, 64
        caches, start, chances = [(torch.zeros(shape), torch.zeros(shape)) for _ in self.attentions], 0, []
        for _ in range(self.steps):
            x = self.embed(tokens) + self.places(torch.arange(start, start + tokens.size(1)))
            for i, cache in enumerate(caches):
                x = x + self.attentions[i](self.norms[2 * i](x), cache, start)
                x = x + self.downs[i](F.gelu(self.ups[i](self.norms[2 * i + 1](x))))
            logits = self.norms[-1](x[:, -1]) @ self.embed.weight.t() / 0.8
            logits[logits < torch.topk(logits, 40)[0][:, [-1]]] = -float("inf")
            start += tokens.size(1)
            chance, tokens = F.softmax(logits, dim=-1).max(dim=-1, keepdim=True)
            chances.append(chance)
        return torch.cat(chances, dim=1)


class BeamSearch(nn.Module):
    """Translates a sentence by a recurrent decoder with additive attention, and gives the scores of its beams."""

    def __init__(self, words, dim, beams):
        super().__init__()
        self.beams, self.embed = beams, nn.Embedding(words, dim)
        self.encoder, self.cell = nn.GRU(dim, dim), nn.GRUCell(2 * dim, dim)
        self.keys, self.query, self.energy = nn.Linear(dim, dim), nn.Linear(dim, dim), nn.Linear(dim, 1)
        self.out = nn.Linear(2 * dim, words)

    def forward(self, source):
        memory, hidden = self.encoder(self.embed(source))
        keys, hidden = self.keys(memory), hidden.repeat(self.beams, 1)
        scores = torch.full((self.beams,), -1e9)
        scores[0] = 0
        sentences = torch.ones(self.beams, 1, dtype=torch.long)
        for _ in range(len(source)):
            energy = self.energy(torch.tanh(keys.unsqueeze(0) + self.query(hidden).unsqueeze(1))).squeeze(2)
            context = F.softmax(energy, dim=1) @ memory
            hidden = self.cell(torch.cat([self.embed(sentences[:, -1]), context], dim=1), hidden)
            logits = F.log_softmax(self.out(torch.cat([hidden, context], dim=1)), dim=1)
            logits = logits.scatter(1, sentences, -1e9)  # no word twice
            scores, best = (scores.unsqueeze(1) + logits).view(-1).topk(self.beams)
            beam, word = torch.div(best, logits.size(1), rounding_mode="floor"), best % logits.size(1)
            sentences, hidden = torch.cat([sentences[beam], word.unsqueeze(1)], dim=1), hidden.index_select(0, beam)
        return scores


class SelectiveScan(nn.Module):
    """A state-space layer whose step, input and output maps depend on the token. The scan is a Python loop."""

    def __init__(self, dim, states):
        super().__init__()
        wide, self.sizes = 2 * dim, [dim // 16, states, states]
        self.norm, self.inward, self.outward = nn.RMSNorm(dim), nn.Linear(dim, 2 * wide), nn.Linear(wide, dim)
        self.conv = nn.Conv1d(wide, wide, 4, padding=3, groups=wide)
        self.select, self.step = nn.Linear(wide, sum(self.sizes), bias=False), nn.Linear(dim // 16, wide)
        self.log_rates, self.skip = nn.Parameter(torch.zeros(wide, states)), nn.Parameter(torch.ones(wide))

    def forward(self, x):
        u, gate = self.inward(self.norm(x)).chunk(2, dim=-1)
        u = F.silu(self.conv(u.transpose(1, 2))[:, :, : x.size(1)].transpose(1, 2))
        delta, into, out_of = self.select(u).split(self.sizes, dim=-1)
        delta = F.softplus(self.step(delta))
        decays = torch.exp(torch.einsum("bld,dn->bldn", delta, -torch.exp(self.log_rates)))
        pushes = torch.einsum("bld,bln,bld->bldn", delta, into, u)
        state, ys = torch.zeros_like(pushes[:, 0]), []
        for decay, push, reader in zip(decays.unbind(1), pushes.unbind(1), out_of.unbind(1), strict=True):
            state = decay * state + push
            ys.append(torch.einsum("bdn,bn->bd", state, reader))
        return x + self.outward((torch.stack(ys, dim=1) + u * self.skip) * F.silu(gate))


class RandomField(nn.Module):
    """A tagger's loss under a linear-chain conditional random field, for padded sentences."""

    def __init__(self, words, dim, tags):
        super().__init__()
        self.embed, self.emit = nn.Embedding(words, dim), nn.Linear(2 * dim, tags)
        self.lstm = nn.LSTM(dim, dim, batch_first=True, bidirectional=True)
        self.moves = nn.Parameter(torch.zeros(tags, tags))

    def forward(self, tokens, tags, lengths):
        mask = torch.arange(tokens.size(1))[None, :] < lengths[:, None]
        emissions = self.emit(self.lstm(self.embed(tokens))[0])
        gold = (emissions.gather(2, tags.unsqueeze(2)).squeeze(2) * mask).sum(1)
        gold = gold + (self.moves[tags[:, :-1], tags[:, 1:]] * mask[:, 1:].float()).sum(1)
        alpha = emissions[:, 0]
        for t in range(1, tokens.size(1)):
            paths = torch.logsumexp(alpha.unsqueeze(2) + self.moves + emissions[:, t].unsqueeze(1), dim=1)
            alpha = torch.where(mask[:, t].unsqueeze(1), paths, alpha)
        return (torch.logsumexp(alpha, dim=1) - gold).mean()
