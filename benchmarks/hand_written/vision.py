"""Images, point clouds, rays and fields."""

from hand_written import F, nn, torch


class WindowAttention(nn.Module):
    """Attention within square windows, which a `shift` moves across the borders of the layer before."""

    def __init__(self, dim, heads, side, window, shift):
        super().__init__()
        self.heads, self.window, self.shift = heads, window, shift
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.offsets = nn.Parameter(torch.zeros((2 * window - 1) ** 2, heads))
        rows, columns = torch.arange(window**2) // window, torch.arange(window**2) % window
        down, across = (at[:, None] - at[None, :] + window - 1 for at in (rows, columns))
        self.register_buffer("relative", down * (2 * window - 1) + across)
        wrapped = (torch.arange(side) >= side - shift).float()
        regions = self.split((2 * wrapped[:, None] + wrapped).view(1, side, side, 1)).squeeze(-1)
        self.register_buffer("apart", regions[:, None, :] != regions[:, :, None])

    def split(self, x):
        b, h, w, c = x.shape
        x = x.view(b, h // self.window, self.window, w // self.window, self.window, c)
        return x.permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, self.window**2, c)

    def forward(self, x):
        b, h, w, c = x.shape
        if self.shift:
            x = torch.roll(x, (-self.shift, -self.shift), (1, 2))
        windows = self.split(x)
        count, n, _ = windows.shape
        qkv = self.qkv(windows).reshape(count, n, 3, self.heads, c // self.heads).permute(2, 0, 3, 1, 4)
        scores = (qkv[0] * (c // self.heads) ** -0.5) @ qkv[1].transpose(-2, -1)
        scores = scores + self.offsets[self.relative.view(-1)].view(n, n, -1).permute(2, 0, 1).unsqueeze(0)
        if self.shift:
            scores = scores.view(b, -1, self.heads, n, n).masked_fill(self.apart[None, :, None], -100.0).flatten(0, 1)
        x = self.proj((scores.softmax(-1) @ qkv[2]).transpose(1, 2).reshape(count, n, c))
        x = x.view(b, h // self.window, w // self.window, self.window, self.window, c)
        x = x.permute(0, 1, 3, 2, 4, 5).reshape(b, h, w, c)
        return torch.roll(x, (self.shift, self.shift), (1, 2)) if self.shift else x


class WindowBlock(nn.Module):
    def __init__(self, dim, side, window, shift):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(dim), WindowAttention(dim, dim // 32, side, window, shift)
        self.norm2, self.fc1, self.fc2 = nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.Linear(4 * dim, dim)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.fc2(F.gelu(self.fc1(self.norm2(x))))


class ShiftedWindows(nn.Module):
    """Two stages of plain and shifted windows, with each four patches merged in between."""

    def __init__(self, pixels, dim, window, classes):
        super().__init__()
        self.patches, self.merge = nn.Conv2d(3, dim, 4, 4), nn.Linear(4 * dim, 2 * dim, bias=False)
        self.fine = nn.ModuleList(WindowBlock(dim, pixels // 4, window, shift) for shift in (0, window // 2))
        self.coarse = nn.ModuleList(WindowBlock(2 * dim, pixels // 8, window, shift) for shift in (0, window // 2))
        self.norm, self.head = nn.LayerNorm(2 * dim), nn.Linear(2 * dim, classes)

    def forward(self, x):
        x = self.patches(x).permute(0, 2, 3, 1).contiguous()
        for block in self.fine:
            x = block(x)
        x = self.merge(torch.cat([x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]], -1))
        for block in self.coarse:
            x = block(x)
        return self.head(self.norm(x).mean((1, 2)))


class ExcitedBlock(nn.Module):
    """An inverted residual whose channels are gated by squeeze and excitation."""

    def __init__(self, inputs, outputs, kernel, stride):
        super().__init__()
        wide = 4 * inputs
        self.expand, self.bn1 = nn.Conv2d(inputs, wide, 1, bias=False), nn.BatchNorm2d(wide)
        self.depthwise = nn.Conv2d(wide, wide, kernel, stride, kernel // 2, groups=wide, bias=False)
        self.bn2, self.fc1, self.fc2 = nn.BatchNorm2d(wide), nn.Linear(wide, wide // 8), nn.Linear(wide // 8, wide)
        self.project, self.bn3 = nn.Conv2d(wide, outputs, 1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x):
        out = F.silu(self.bn1(self.expand(x)))
        out = F.silu(self.bn2(self.depthwise(out)))
        b, c, _, _ = out.size()
        gate = torch.sigmoid(self.fc2(F.relu(self.fc1(F.adaptive_avg_pool2d(out, 1).view(b, c)))))
        out = self.bn3(self.project(out * gate.view(b, c, 1, 1).expand_as(out)))
        return out + x if out.shape == x.shape else out


class Excited(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.stem, self.bn = nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16)
        sizes = (16, 24, 3, 2), (24, 24, 3, 1), (24, 48, 5, 2), (48, 48, 5, 1), (48, 96, 3, 2), (96, 96, 3, 1)
        self.blocks, self.head = nn.ModuleList(ExcitedBlock(*size) for size in sizes), nn.Linear(96, classes)

    def forward(self, x):
        x = F.silu(self.bn(self.stem(x)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(dim=(2, 3)))


class EdgeConvolutions(nn.Module):
    """Each point of a cloud takes the largest of the features of the edges to its nearest neighbours."""

    def __init__(self, neighbours, widths, classes):
        super().__init__()
        self.k = neighbours
        pairs = zip((3, *widths), widths, strict=False)
        self.convs = nn.ModuleList(nn.Conv2d(2 * a, b, 1, bias=False) for a, b in pairs)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.head = nn.Linear(2 * sum(widths), classes)

    def forward(self, points):
        nearest = torch.cdist(points, points).topk(self.k, largest=False).indices
        clouds, x, levels = torch.arange(len(points)).view(-1, 1, 1), points, []
        for conv, norm in zip(self.convs, self.norms, strict=True):
            centres = x.unsqueeze(2).repeat(1, 1, self.k, 1)
            edges = torch.cat([x[clouds, nearest] - centres, centres], 3).permute(0, 3, 1, 2)
            x = F.leaky_relu(norm(conv(edges)), 0.2).max(dim=-1)[0].transpose(1, 2)
            levels.append(x)
        x = torch.cat(levels, 2)
        return self.head(torch.cat([x.max(1)[0], x.mean(1)], 1))


class RadianceField(nn.Module):
    """The colours of rays (origin, direction), from even samples and then more where those met matter."""

    def __init__(self, width, samples):
        super().__init__()
        self.samples = samples
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in ((39, width), (width, width), (width, 4)))

    def render(self, rays, depths):
        points = rays[:, None, :3] + rays[:, None, 3:] * depths[..., None]
        x = torch.cat([points] + [wave(points * 2.0**i) for i in range(6) for wave in (torch.sin, torch.cos)], -1)
        for layer in self.layers[:-1]:
            x = F.relu(layer(x))
        x = self.layers[-1](x)
        gaps = F.pad(depths[:, 1:] - depths[:, :-1], (0, 1), value=1.0)
        alpha = 1 - torch.exp(-F.softplus(x[..., 3]) * gaps)
        weights = alpha * torch.cumprod(torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha + 1e-10], -1), -1)[:, :-1]
        return (weights[..., None] * torch.sigmoid(x[..., :3])).sum(-2), weights

    def forward(self, rays):
        even = torch.linspace(0.02, 0.98, self.samples).expand(len(rays), -1).contiguous()
        coarse, weights = self.render(rays, even)
        shares = torch.cumsum(weights.detach() + 1e-3, -1)
        shares = shares / shares[:, -1:]
        above = torch.searchsorted(shares, even, right=True).clamp(1, self.samples - 1)
        low, high = torch.gather(shares, 1, above - 1), torch.gather(shares, 1, above)
        near, far = torch.gather(even, 1, above - 1), torch.gather(even, 1, above)
        depths, _ = torch.sort(torch.cat([even, near + (even - low) / (high - low) * (far - near)], -1), -1)
        return coarse + self.render(rays, depths)[0]


class Capsules(nn.Module):
    """Capsules that vote for classes, with three rounds of routing by agreement."""

    def __init__(self, classes):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 5, 2), nn.Conv2d(32, 64, 3, 2)
        self.poses = nn.Parameter(torch.zeros(200, classes, 16, 8))

    @staticmethod
    def squash(s):
        square = (s**2).sum(-1, keepdim=True)
        return square / (1 + square) * s / torch.sqrt(square + 1e-8)

    def forward(self, x):
        u = self.squash(self.conv2(F.relu(self.conv1(x))).reshape(len(x), -1, 8))
        votes = torch.einsum("ijdk,bik->bijd", self.poses, u)
        logits = votes.new_zeros(votes.shape[:3])
        for turn in range(3):
            v = self.squash(torch.einsum("bij,bijd->bjd", F.softmax(logits, dim=2), votes))
            if turn < 2:
                logits = logits + torch.einsum("bijd,bjd->bij", votes, v)
        return v.norm(dim=-1)
