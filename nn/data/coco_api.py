"""The way to pycocotools, which scores detections and codes masks."""

import warnings
from typing import Any

import numpy as np

from autodiff.lazy import optional_module


def pycocotools(module: str) -> Any:
    """One of its modules: "coco", "cocoeval" or "mask"."""
    return optional_module(f"pycocotools.{module}", "detection", "COCO's scores and masks need pycocotools")


def encode_masks(masks: np.ndarray) -> list[dict]:
    """The run-length code of each of the boolean masks (N, H, W)."""
    return pycocotools("mask").encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8))


def decode_mask(code: dict) -> np.ndarray:
    """The uint8 mask (H, W) of a run-length code."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # it predates NumPy 2's `copy=`
        return pycocotools("mask").decode(code)
