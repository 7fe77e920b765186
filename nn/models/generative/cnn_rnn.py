"""A CNN joined to an RNN: for captions, for questions about images, and for video.

`backbone` is a classifier's name, or a backbone such as `create("resnet18", pretrained=True, features_only=True)`.
"""

import autodiff as ad
from autodiff.core import Tensor, as_operand
from autodiff.counts import require_counts

from ... import functional as F
from ...layers import GRU, LSTM, Embedding, Linear
from ...module import Module
from ...module.training_mode import in_mode
from ..backbone import checked_backbone
from ..registry import create, register
from .autoregressive import checked_tokens
from .language import RNNGenerator

__all__ = ["LRCN", "Captioner", "PixelRecurrentCNN", "QuestionAnswerer"]

# The token that ends a caption or a question, and fills the rest of its row.
END = 0


class _ImageEncoder(Module):
    """From images (N, in_channels, H, W) to vectors (N, width), by averaging the backbone's coarsest map."""

    def __init__(self, backbone: str | Module, in_channels: int, width: int) -> None:
        if isinstance(backbone, str):
            backbone = create(backbone, features_only=True, in_channels=in_channels)
        self.backbone = checked_backbone(backbone)
        self.stride = max(self.backbone.channels)
        self.project = Linear(self.backbone.channels[self.stride], width)

    def forward(self, images: Tensor) -> Tensor:
        return self.project(self.backbone(as_operand(images))[self.stride].mean((2, 3)))


def _words(model: Module, images: Tensor, tokens: Tensor) -> Tensor:
    tokens = checked_tokens(model, tokens, model.num_tokens)
    if tokens.ndim != 2 or len(tokens) != len(images):
        raise ValueError(f"{type(model).__name__}: expected tokens of shape ({len(images)}, T), got {tokens.shape}")
    return tokens


def _after_end(tokens: Tensor) -> Tensor:
    """Where tokens (N, T) come after their row's first END."""
    ends = (tokens == END).long()
    return ends.cumsum(1) > ends


def _video(model: Module, videos: Tensor) -> Tensor:
    videos = as_operand(videos)
    if videos.ndim != 5 or not videos.shape[1]:
        raise ValueError(f"{type(model).__name__}: expected videos (N, T, C, H, W), got shape {videos.shape}")
    return videos


class Captioner(Module):
    """Captions (N, T) for images (N, in_channels, H, W), from an LSTM that sees the image's features at each step.

    Token 0 ends a caption, and what follows it is ignored.
    """

    def __init__(
        self,
        num_tokens: int = 10000,
        width: int = 512,
        backbone: str | Module = "resnet18",
        in_channels: int = 3,
        dropout: float = 0.0,
    ) -> None:
        require_counts(self, num_tokens=num_tokens, width=width)
        self.num_tokens = num_tokens
        self.encoder = _ImageEncoder(backbone, in_channels, width)
        self.decoder = RNNGenerator(num_tokens, width, dropout=dropout, context_size=width)

    def forward(self, images: Tensor, captions: Tensor) -> Tensor:
        """The logits (N, num_tokens, T) of each word, given the image and the words before it."""
        return self.decoder(_words(self, images, captions), self.encoder(images))

    def loss(self, logits: Tensor, captions: Tensor, reduction: str = "mean") -> Tensor:
        """The mean of −ln p for one word: the loss for `nn.fit`, on batches (images, captions, captions)."""
        captions = checked_tokens(self, captions, self.num_tokens)
        return F.cross_entropy(logits, captions.masked_fill(_after_end(captions), -100), reduction=reduction)

    def log_prob(self, images: Tensor, captions: Tensor) -> Tensor:
        """ln p(caption | image), of shape (N,)."""
        return -self.loss(self(images, captions), captions, "none").sum(1)

    def sample(
        self, images: Tensor, length: int = 20, *, temperature: float = 1.0, generator: ad.Generator | None = None
    ) -> Tensor:
        """Draw a caption for each image, in evaluation mode, as (N, length)."""
        context = self._context(images)
        words = self.decoder.sample(len(context), length, context=context, temperature=temperature, generator=generator)
        return words.masked_fill(_after_end(words), END)

    def decode(self, images: Tensor, length: int = 20, beams: int = 3) -> Tensor:
        """The likeliest caption that beam search finds for each image, as (N, length). One beam is greedy."""
        return self.decoder.beam_search(length, beams, context=self._context(images), end=END)

    def _context(self, images: Tensor) -> Tensor:
        with in_mode(self, training=False), ad.no_grad():
            return self.encoder(images)


class QuestionAnswerer(Module):
    """From images (N, in_channels, H, W) and questions (N, T) to the logits (N, num_classes) of the answers.

    An LSTM reads the image's features as a first word, and then the question up to its first token 0. Its last state
    is multiplied by those features, so that a long question does not make it forget the image.
    """

    def __init__(
        self,
        num_tokens: int = 10000,
        num_classes: int = 1000,
        width: int = 512,
        backbone: str | Module = "resnet18",
        in_channels: int = 3,
    ) -> None:
        require_counts(self, num_tokens=num_tokens, num_classes=num_classes, width=width)
        self.num_tokens = num_tokens
        self.encoder = _ImageEncoder(backbone, in_channels, width)
        self.embedding, self.rnn = Embedding(num_tokens, width), LSTM(width, width, batch_first=True)
        self.classifier = Linear(width, num_classes)

    def forward(self, images: Tensor, questions: Tensor) -> Tensor:
        questions, seen = _words(self, images, questions), self.encoder(images)
        states = self.rnn(ad.cat([seen[:, None], self.embedding(questions)], 1))[0]
        lengths = ((questions == END).cumsum(1) == 0).sum(1)
        return self.classifier(states[ad.arange(len(states), device=states.device), lengths] * seen.tanh())


class LRCN(Module):
    """From videos (N, T, in_channels, H, W) to logits (N, num_classes): a CNN on each frame, and then an LSTM."""

    def __init__(
        self, num_classes: int = 101, width: int = 256, backbone: str | Module = "resnet18", in_channels: int = 3
    ) -> None:
        require_counts(self, num_classes=num_classes, width=width)
        self.encoder = _ImageEncoder(backbone, in_channels, width)
        self.rnn, self.classifier = LSTM(width, width, batch_first=True), Linear(width, num_classes)

    def forward(self, videos: Tensor) -> Tensor:
        videos = _video(self, videos)
        frames = self.encoder(videos.flatten(0, 1)).unflatten(0, videos.shape[:2])
        return self.classifier(self.rnn(frames)[0].mean(1))


class PixelRecurrentCNN(Module):
    """From videos (N, T, in_channels, H, W) to logits (N, num_classes): a GRU on each pixel, and then a CNN.

    The GRU sums up a pixel's history in `width` channels, which a `backbone` given as a module must take.
    """

    def __init__(
        self, num_classes: int = 101, width: int = 8, backbone: str | Module = "resnet18", in_channels: int = 3
    ) -> None:
        require_counts(self, num_classes=num_classes, width=width)
        self.rnn, self.classifier = GRU(in_channels, width), _ImageEncoder(backbone, width, num_classes)

    def forward(self, videos: Tensor) -> Tensor:
        videos = _video(self, videos)
        histories = self.rnn(videos.permute(1, 0, 3, 4, 2).flatten(1, 3))[1][0]
        return self.classifier(histories.unflatten(0, (len(videos), *videos.shape[3:])).movedim(3, 1))


register("generative", Captioner, {"captioner": {}})
register("generative", QuestionAnswerer, {"question_answerer": {}})
register("generative", LRCN, {"lrcn": {}})
register("generative", PixelRecurrentCNN, {"pixel_recurrent_cnn": {}})
