"""A small GPT that learns the Zen of Python, one character at a time, and then recites it."""

import codecs
import contextlib
import io
import math

import autodiff as torch
import nn
import nn.functional as F
import optim
from nn.data import DataLoader, Dataset

CONTEXT, WIDTH, HEADS, LAYERS, EPOCHS = 24, 48, 4, 2, 8
device = "cuda" if torch.cuda.is_available() else "cpu"


class CharDataset(Dataset):
    def __init__(self, text: str) -> None:
        self.chars = sorted(set(text))
        self.data = self.encode(text)

    def encode(self, text: str) -> torch.Tensor:
        return torch.LongTensor([self.chars.index(char) for char in text])

    def __len__(self) -> int:
        return len(self.data) - CONTEXT

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        chunk = self.data[index : index + CONTEXT + 1]
        return chunk[:-1], chunk[1:]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.05))
        self.register_buffer("future", torch.ones(CONTEXT, CONTEXT).triu(diagonal=1).bool(), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, _ = x.size()
        q, k, v = self.qkv(self.norm1(x)).reshape(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
        scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(q.size(-1))
        weights = F.softmax(scores.masked_fill(self.future[:length, :length], float("-inf")), dim=-1)
        x = x + self.out((weights @ v).transpose(1, 2).contiguous().view(batch, length, WIDTH))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Parameter(torch.zeros(1, CONTEXT, WIDTH))
        self.blocks = nn.ModuleList([Block() for _ in range(LAYERS)])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.trunc_normal_(self.tokens.weight, std=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions[:, : tokens.size(1)]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    @torch.inference_mode()
    def generate(self, tokens: torch.Tensor, count: int, temperature: float = 0.5, top_k: int = 5) -> torch.Tensor:
        for _ in range(count):
            logits = self(tokens[:, -CONTEXT:])[:, -1, :] / temperature
            logits[logits < logits.topk(top_k).values[:, [-1]]] = -math.inf
            tokens = torch.cat((tokens, torch.multinomial(logits.softmax(dim=-1), num_samples=1)), dim=1)
        return tokens


def main() -> dict[str, float]:
    torch.manual_seed(0)
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    dataset = CharDataset(codecs.decode(this.s, "rot13"))
    loader = DataLoader(dataset, batch_size=32, shuffle=True)

    model = GPT(len(dataset.chars)).to(device)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = optim.AdamW(groups, betas=(0.9, 0.95))
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, epochs=EPOCHS, steps_per_epoch=len(loader))

    perplexities = []
    for epoch in range(EPOCHS):
        losses = []
        for inputs, targets in loader:
            logits = model(inputs.to(device))
            loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.to(device).view(-1))
            optimizer.zero_grad(set_to_none=True)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
            optimizer.step()
            scheduler.step()
            losses.append(loss.detach())
        perplexities.append(math.exp(torch.stack(losses).mean()))
        print(f"epoch {epoch}: perplexity {perplexities[-1]:.2f}, gradient norm {norm:.2f}")

    model.eval()
    tokens = model.generate(dataset.encode("Beautiful is").unsqueeze(0).to(device), 80)
    print("".join(dataset.chars[token] for token in tokens[0]))
    return {"first_perplexity": perplexities[0], "last_perplexity": perplexities[-1]}


if __name__ == "__main__":
    main()
