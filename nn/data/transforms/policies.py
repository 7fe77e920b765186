"""Augmentation by policies: each image gets a few changes from a fixed list, at drawn or published strengths."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import tones
from .base import Draw, Fill, Transform, is_pil, rounded_to
from .colour import brightened, contrasted, saturated
from .warping import Interpolation, blends, read_at

__all__ = ["AugMix", "AutoAugment", "AutoAugmentPolicy", "RandAugment", "TrivialAugmentWide"]
_MOVES = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
_BLENDS: dict[str, Callable] = {"Brightness": brightened, "Color": saturated, "Contrast": contrasted}
_WITHOUT_AMOUNT = {"AutoContrast": tones.stretched, "Equalize": tones.equalized, "Invert": tones.inverted}
_CHANGES = "Identity", *_MOVES, *_BLENDS, "Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize"
# The sub-policies that Cubuk et al. (2019) found: two changes, each with its chance in tenths and its strength.
_POLICIES = {
    "imagenet": """
        Posterize:4:8+Rotate:6:9 Solarize:6:5+AutoContrast:6 Equalize:8+Equalize:6 Posterize:6:7+Posterize:6:6
        Equalize:4+Solarize:2:4 Equalize:4+Rotate:8:8 Solarize:6:3+Equalize:6 Posterize:8:5+Equalize:10
        Rotate:2:3+Solarize:6:8 Equalize:6+Posterize:4:6 Rotate:8:8+Color:4:0 Rotate:4:9+Equalize:6
        Equalize:0+Equalize:8 Invert:6+Equalize:10 Color:6:4+Contrast:10:8 Rotate:8:8+Color:10:2 Color:8:8+Solarize:8:7
        Sharpness:4:7+Invert:6 ShearX:6:5+Equalize:10 Color:4:0+Equalize:6 Equalize:4+Solarize:2:4
        Solarize:6:5+AutoContrast:6 Invert:6+Equalize:10 Color:6:4+Contrast:10:8 Equalize:8+Equalize:6
    """,
    "cifar10": """
        Invert:1+Contrast:2:6 Rotate:7:2+TranslateX:3:9 Sharpness:8:1+Sharpness:9:3 ShearY:5:8+TranslateY:7:9
        AutoContrast:5+Equalize:9 ShearY:2:7+Posterize:3:7 Color:4:3+Brightness:6:7 Sharpness:3:9+Brightness:7:9
        Equalize:6+Equalize:5 Contrast:6:7+Sharpness:6:5 Color:7:7+TranslateX:5:8 Equalize:3+AutoContrast:4
        TranslateY:4:3+Sharpness:2:6 Brightness:9:6+Color:2:8 Solarize:5:2+Invert:0 Equalize:2+AutoContrast:6
        Equalize:2+Equalize:6 Color:9:9+Equalize:6 AutoContrast:8+Solarize:2:8 Brightness:1:3+Color:7:0
        Solarize:4:5+AutoContrast:9 TranslateY:9:9+TranslateY:7:9 AutoContrast:9+Solarize:8:3 Equalize:8+Invert:1
        TranslateY:7:9+AutoContrast:9
    """,
    "svhn": """
        ShearX:9:4+Invert:2 ShearY:9:8+Invert:7 Equalize:6+Solarize:6:6 Invert:9+Equalize:6 Equalize:6+Rotate:9:3
        ShearX:9:4+AutoContrast:8 ShearY:9:8+Invert:4 ShearY:9:5+Solarize:2:6 Invert:9+AutoContrast:8
        Equalize:6+Rotate:9:3 ShearX:9:4+Solarize:3:3 ShearY:8:8+Invert:7 Equalize:9+TranslateY:6:6 Invert:9+Equalize:6
        Contrast:3:3+Rotate:8:4 Invert:8+TranslateY:0:2 ShearY:7:6+Solarize:4:8 Invert:6+Rotate:8:4
        ShearY:3:7+TranslateX:9:3 ShearX:1:6+Invert:6 Solarize:7:2+TranslateY:6:7 ShearY:8:4+Invert:8
        ShearX:7:9+TranslateY:8:3 ShearY:8:5+AutoContrast:7 ShearX:7:2+Invert:1
    """,
}


class _Policy(Transform):
    # The strongest shear, turn in degrees and blend; and the bits that posterizing keeps at its weakest and strongest.
    _shear, _turn, _blend, _bits = 0.3, 30, 0.9, (8, 4)

    def __init__(self, interpolation: Interpolation, fill: Fill | None) -> None:
        self.interpolation, self.fill = interpolation, 0 if fill is None else fill
        blends(self)

    def _shift(self, side: int) -> float:
        """The farthest shift, in pixels, along a side of this length."""
        return side * 150 / 331

    def _of_image(self, image: Any, draws: Callable[[int], Draw]) -> Any:
        return super()._of_image(image.convert("RGB") if is_pil(image) and image.mode == "P" else image, draws)

    def _changed(self, images: np.ndarray, names: Sequence[str], strengths: Any, coins: np.ndarray) -> np.ndarray:
        """Each image under its own change, at a strength from 0 to 1, in the direction that its coin decides."""
        result, strengths = images.copy(), np.broadcast_to(strengths, len(images))
        for name in set(names) - {"Identity"}:
            chosen = np.array(names) == name
            strength, sign = (x[chosen].reshape(-1, 1, 1, 1) for x in (strengths, np.where(coins < 0.5, -1, 1)))
            result[chosen] = self._change(images[chosen], name, strength, sign * strength)
        return result

    def _change(self, images: np.ndarray, name: str, strength: np.ndarray, signed: np.ndarray) -> np.ndarray:
        if name in _MOVES:
            return self._moved(images, name, signed[:, 0])
        if name in _BLENDS:
            factor = (1 + self._blend * signed).astype(np.float32)
            return tones.as_levels(_BLENDS[name](images.astype(np.result_type(images, factor)), factor), images.dtype)
        if name == "Sharpness":
            return tones.sharpened(images, 1 + self._blend * signed)
        if name == "Posterize":
            return tones.posterized(images, self._bits[0] - np.rint(strength * (self._bits[0] - self._bits[1])))
        if name == "Solarize":
            return tones.solarized(images, tones.white(images.dtype) * (1 - strength))
        return _WITHOUT_AMOUNT[name](images)

    def _moved(self, images: np.ndarray, name: str, amount: np.ndarray) -> np.ndarray:
        height, width = images.shape[2:]
        y, x = np.indices((len(images), height, width))[1:]
        if name == "Rotate":
            turn, x, y = np.radians(self._turn * amount), x - (width - 1) / 2, y - (height - 1) / 2
            x, y = np.cos(turn) * x - np.sin(turn) * y, np.cos(turn) * y + np.sin(turn) * x
            x, y = x + (width - 1) / 2, y + (height - 1) / 2
        elif name.endswith("X"):  # a shear keeps the top left corner in place
            x = x + (self._shear * amount * (y + 0.5) if name == "ShearX" else -np.trunc(self._shift(width) * amount))
        else:
            y = y + (self._shear * amount * (x + 0.5) if name == "ShearY" else -np.trunc(self._shift(height) * amount))
        return read_at(images, y, x, blends(self), self.fill)


def _picked(choices: Sequence, uniform: np.ndarray) -> list:
    return [choices[int(number * len(choices))] for number in uniform]


class RandAugment(_Policy):
    """`num_ops` random changes, at the strength `magnitude` of `num_magnitude_bins` (Cubuk et al., 2020)."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = "nearest",
        fill: Fill | None = None,
    ) -> None:
        if not 0 <= magnitude < num_magnitude_bins:
            raise ValueError(f"RandAugment: magnitude must be from 0 to {num_magnitude_bins - 1}, got {magnitude}")
        self.num_ops, self.magnitude, self.num_magnitude_bins = num_ops, magnitude, num_magnitude_bins
        super().__init__(interpolation, fill)

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        for choice, coins in (draw(2) for _ in range(self.num_ops)):
            strength = self.magnitude / max(self.num_magnitude_bins - 1, 1)
            images = self._changed(images, _picked(_CHANGES, choice), strength, coins)
        return images


class TrivialAugmentWide(_Policy):
    """One random change, at a random strength from a wide range (Müller and Hutter, 2021)."""

    _shear, _turn, _blend, _bits = 0.99, 135, 0.99, (8, 2)

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Interpolation = "nearest", fill: Fill | None = None
    ) -> None:
        self.num_magnitude_bins = num_magnitude_bins
        super().__init__(interpolation, fill)

    def _shift(self, side: int) -> float:
        return 32

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        choice, strength, coins = draw(3)
        strengths = _picked(np.linspace(0, 1, self.num_magnitude_bins).tolist(), strength)
        return self._changed(images, _picked(_CHANGES, choice), strengths, coins)


class AutoAugmentPolicy(enum.StrEnum):
    """The data set on which a policy was learnt."""

    IMAGENET, CIFAR10, SVHN = "imagenet", "cifar10", "svhn"


def _step(text: str) -> tuple[str, float, int | None]:
    name, tenths, *strength = text.split(":")
    return name, int(tenths) / 10, int(strength[0]) if strength else None


class AutoAugment(_Policy):
    """One of 25 learnt pairs of changes (Cubuk et al., 2019). `policies` holds their (name, chance, strength to 9)."""

    def __init__(
        self, policy: str = "imagenet", interpolation: Interpolation = "nearest", fill: Fill | None = None
    ) -> None:
        self.policy = AutoAugmentPolicy(policy)
        self.policies = [tuple(map(_step, pair.split("+"))) for pair in _POLICIES[self.policy].split()]
        super().__init__(interpolation, fill)

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        for steps in zip(*_picked(self.policies, draw(1)[0]), strict=True):
            luck, coins = draw(2)
            names = [name if own < chance else "Identity" for (name, chance, _), own in zip(steps, luck, strict=True)]
            images = self._changed(images, names, [(strength or 0) / 9 for *_, strength in steps], coins)
        return images


class AugMix(_Policy):
    """A random blend of the image and `mixture_width` chains of changes (Hendrycks et al., 2020).

    A chain has `chain_depth` changes, by default 1 to 3. `all_ops` includes those of colour, contrast and sharpness.
    """

    _bits = 4, 0

    def __init__(
        self,
        severity: int = 3,
        mixture_width: int = 3,
        chain_depth: int = -1,
        alpha: float = 1.0,
        all_ops: bool = True,
        interpolation: Interpolation = "bilinear",
        fill: Fill | None = None,
    ) -> None:
        if not 1 <= severity <= 10:
            raise ValueError(f"AugMix: severity must be from 1 to 10, got {severity}")
        self.severity, self.mixture_width, self.chain_depth = severity, mixture_width, chain_depth
        self.alpha, self.all_ops = alpha, all_ops
        super().__init__(interpolation, fill)

    def _shift(self, side: int) -> float:
        return side / 3

    def _shares(self, seed: float) -> list[float]:
        rng = np.random.default_rng(int(seed * 2**53))
        own = rng.beta(self.alpha, self.alpha)
        return [own, *(1 - own) * rng.dirichlet([self.alpha] * self.mixture_width)]

    def apply(self, images: np.ndarray, draw: Draw) -> np.ndarray:
        changes = [name for name in _CHANGES[1:] if self.all_ops or name not in (*_BLENDS, "Sharpness")]
        own, *shares = np.array([*map(self._shares, draw(1)[0])], np.float32).T[..., None, None, None]
        mixture = own * images
        for share in shares:
            chain, depths = images, _picked([self.chain_depth] if self.chain_depth > 0 else [1, 2, 3], draw(1)[0])
            for position in range(self.chain_depth if self.chain_depth > 0 else 3):
                choice, strength, coins = draw(3)
                names = np.where(position < np.array(depths), _picked(changes, choice), "Identity").tolist()
                chain = self._changed(chain, names, np.floor(strength * self.severity) / 9, coins)
            mixture += share * chain
        return rounded_to(mixture, images.dtype)
