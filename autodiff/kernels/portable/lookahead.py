"""Which weight comes next, so that idle workers can bring it into the cache.

A language model that decodes spends half its time waiting for weights, and the other half in Python, while memory and
the workers are idle. It reads its weights in the same order for each token. So each product of few rows notes its
weight here as the successor of the last, and workers with nothing to do follow those links (`cpu/runtime/driver.py`).
They only prefetch, which is harmless at any address, so nothing here needs a lock or can change a result.
"""

import weakref

import numpy as np

from autodiff.kernels import tuning

# The table begins with the row of the weight in use, and a count of the bytes of all weights up to that one's end.
CURRENT, CONSUMED = 0, 1
# A weight's row, which is known by where it starts. That at `NOWHERE` has no bytes.
ADDRESS, BYTES, NEXT, _ROW = range(4)
NOWHERE = 16

table = np.zeros(NOWHERE + _ROW * (1 + tuning.LOOKAHEAD_WEIGHTS), np.int64)
table[CURRENT] = table[NOWHERE + NEXT] = NOWHERE
_words = table.data
_free = list(range(NOWHERE + _ROW, len(table), _ROW))
# By the id of each weight: its row, and the reference whose end frees that.
_rows: dict[int, tuple[int, weakref.ref]] = {}
_total_bytes = 0


def _add(weight: np.ndarray) -> tuple | None:
    global _total_bytes
    if not (weight.flags.forc and _free):
        return None
    key, row, nbytes, rows, free = id(weight), _free.pop(), weight.nbytes, _rows, _free

    def forget(reference: weakref.ref) -> None:
        global _total_bytes
        _total_bytes -= nbytes
        rows.pop(key, None)
        free.append(row)

    _total_bytes += nbytes
    _words[row + ADDRESS], _words[row + BYTES], _words[row + NEXT] = weight.ctypes.data, nbytes, NOWHERE
    return _rows.setdefault(key, (row, weakref.ref(weight, forget)))


def note(weight: np.ndarray) -> None:
    """Note that a product is about to stream this weight from memory."""
    known = _rows.get(id(weight)) or (weight.nbytes >= tuning.COPY_LEAST_BYTES and _add(weight))
    # The weights of a small model stay in the cache anyway.
    if known and _total_bytes >= tuning.LOOKAHEAD_LEAST_BYTES:
        row, link, passed = known[0], _words[CURRENT] + NEXT, weight.nbytes
        if _words[link] != row:  # the workers have gone astray, and start again if they find that they are behind
            _words[link], passed = row, passed + 2 * tuning.LOOKAHEAD_BYTES
        _words[CURRENT] = row
        _words[CONSUMED] += passed
