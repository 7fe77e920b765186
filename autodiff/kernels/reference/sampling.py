"""The Mersenne Twister (Matsumoto and Nishimura, 1998), and what PyTorch makes of its words.

Words are int32, as arrays or as lanes, so a mask follows each shift to the right.
"""

import math
from typing import Any

import numpy as np

# How many words the state has, and how far ahead each new one looks.
WORDS, LAG = 624, 397


def twist(word: Any, following: Any, far: Any) -> Any:
    """The word of the next state that replaces `word`."""
    mixed = (word & -(2**31)) | (following & (2**31 - 1))
    return far ^ ((mixed >> 1) & (2**31 - 1)) ^ ((following & 1) * (0x9908B0DF - 2**32))


def temper(word: Any) -> Any:
    """The output for a word of the state."""
    word = word ^ ((word >> 11) & (2**21 - 1))
    word = word ^ ((word << 7) & (0x9D2C5680 - 2**32))
    word = word ^ ((word << 15) & (0xEFC60000 - 2**32))
    return word ^ ((word >> 18) & (2**14 - 1))


def twisted(like: np.ndarray, key: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The outputs of N states from `key` on, in the shape (N, 624) of `like`; and rows that begin with the last."""
    words = np.resize(key, like.size)
    for start in range(0, like.size - WORDS, WORDS - LAG):
        stop = min(start + WORDS - LAG, like.size - WORDS)
        word, following, far, new = (words[start + ahead : stop + ahead] for ahead in (0, 1, LAG, WORDS))
        new[:] = twist(word, following, far)
    return temper(words).reshape(like.shape), words[None, -WORDS:]


def fractions(pairs: Any) -> Any:
    """The 53 bits of a float64 draw, for two words that are read as one int64. The first word has the high bits."""
    return ((pairs & (2**21 - 1)) << 32) | ((pairs >> 32) & (2**32 - 1))


def normal_blocks(uniform: np.ndarray) -> np.ndarray:
    """Box and Muller's transform of draws from [0, 1) of shape (N, 2, 8): radii from one row, angles from the other."""
    radius, angle = np.sqrt(-2 * np.log(1 - uniform[:, :1])), uniform[:, 1:] * (2 * math.pi)
    return radius * np.concatenate([np.cos(angle), np.sin(angle)], 1)


def shuffled(words: np.ndarray) -> np.ndarray:
    """Fisher and Yates's permutation of N + 1 numbers, for N random words in int64."""
    order = list(range(len(words) + 1))
    for at, word in enumerate(words.tolist()):
        other = at + word % (len(order) - at)
        order[at], order[other] = order[other], order[at]
    return np.array(order, np.int64)
