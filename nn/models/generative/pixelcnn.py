"""PixelCNN (van den Oord et al., 2016): images, a pixel at a time, by masked convolutions."""

import autodiff as ad
from autodiff.core import Operand, Tensor
from autodiff.counts import require_counts

from ... import functional as F
from ...functional.spatial import Size, per_axis
from ...layers import Conv2d, ModuleList, ReLU, Sequential
from ...parameter import Buffer
from ..registry import register
from .autoregressive import Autoregressive, Cache, checked_tokens

__all__ = ["PixelCNN"]


class _MaskedConv2d(Conv2d):
    """Sees the rows above, the pixels to the left, and at its own pixel the earlier colours, and its own if `own`.

    Channel i belongs to colour i % colours. The lower half of the kernel would be all masked, and is left out.
    """

    def __init__(self, in_channels: int, out_channels: int, size: int, colours: int, own: bool = True) -> None:
        self.margin = size // 2
        # Causal padding rules out Winograd's method, whose rounding errors would carry later pixels to earlier ones.
        super().__init__(in_channels, out_channels, (self.margin + 1, size), padding="causal")
        reading, writing = ad.arange(in_channels) % colours, ad.arange(out_channels)[:, None] % colours
        mask = ad.ones_like(self.weight)
        mask[:, :, -1, self.margin] = reading <= writing if own else reading < writing
        mask[:, :, -1, self.margin + 1 :] = 0
        self.mask = Buffer(mask, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        if not self.margin:
            return self._conv_forward(input, self.weight * self.mask, self.bias)
        # Causal padding is all on the left, so the output is shifted back to centre the kernel.
        widened = F.pad(input, (0, self.margin))
        return self._conv_forward(widened, self.weight * self.mask, self.bias)[..., self.margin :]


class PixelCNN(Autoregressive):
    """Images (N, in_channels, *image_size) of whole numbers below `num_tokens`: row by row, and colour by colour.

    A prefix for `sample` is the top rows. Each step of sampling runs the network on the rows so far.
    """

    caches = False
    shape: tuple[int, ...]

    def __init__(
        self,
        num_tokens: int = 256,
        width: int = 64,
        depth: int = 7,
        in_channels: int = 1,
        image_size: Size = 28,
        kernel_size: int = 7,
        context_size: int | None = None,
    ) -> None:
        require_counts(self, depth=depth, in_channels=in_channels, kernel_size=kernel_size)
        shape = (in_channels, *per_axis(image_size, 2, "PixelCNN: image_size", 1))
        super().__init__(num_tokens, width, context_size, shape)
        if kernel_size % 2 == 0 or kernel_size < 3 or width < 2 * in_channels:
            raise ValueError(
                "PixelCNN: needs an odd kernel_size from 3, and a width of at least twice in_channels; "
                f"got {kernel_size}, {width} and {in_channels}"
            )

        def stack(*layers: tuple[int, int, int]) -> Sequential:
            return Sequential(*(part for sizes in layers for part in (ReLU(), _MaskedConv2d(*sizes, in_channels))))

        half = width // 2
        self.stem = _MaskedConv2d(in_channels, width, kernel_size, in_channels, own=False)
        self.blocks = ModuleList(stack((width, half, 1), (half, half, 3), (half, width, 1)) for _ in range(depth))
        self.head = stack((width, width, 1), (width, num_tokens * in_channels, 1))

    def predict(self, previous: Tensor, bias: Tensor | int, cache: Cache | None) -> Tensor:
        (colours, _, columns), length = self.shape, previous.shape[1]
        # The masks do the shifting, so the start token goes, and the last row is filled up.
        tokens = F.pad(previous[:, 1:], (0, 1 + -length % (columns * colours)))
        images = self._as_samples(tokens).to(self.stem.weight.dtype) * (2 / max(self.num_tokens - 1, 1)) - 1
        x = (self.stem(images).movedim(1, 3) + (bias if isinstance(bias, int) else bias[:, None])).movedim(3, 1)
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(x).unflatten(1, (self.num_tokens, colours))
        return logits.permute(0, 3, 4, 2, 1).flatten(1, 3)[:, :length]

    def _as_sequences(self, x: Operand, whole: bool = True) -> Tensor:
        x, (colours, rows, columns) = checked_tokens(self, x, self.num_tokens), self.shape
        if x.ndim != 4 or x.shape[1::2] != (colours, columns) or (whole and x.shape[2] != rows):
            wanted = f"(N, {colours}, {rows if whole else 'rows'}, {columns})"
            raise ValueError(f"PixelCNN: expected images of shape {wanted}, got {x.shape}")
        return x.movedim(1, 3).flatten(1)

    def _as_samples(self, sequences: Tensor) -> Tensor:
        colours, _, columns = self.shape
        rows = sequences.shape[-1] // (columns * colours)
        return sequences.unflatten(-1, (rows, columns, colours)).movedim(-1, -3)


register("generative", PixelCNN, {"pixelcnn": {}})
