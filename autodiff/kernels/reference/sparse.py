"""Products with sparse matrices. Every index has been checked against the axis that it names."""

import numpy as np


def group_by(keys: np.ndarray, others: np.ndarray, *, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sort entries stably by their `keys`, which are below `count`. All are integer vectors of one dtype.

    Gives where each key's run starts, (count + 1,); the entries' former positions; and `others` in the new order.
    """
    order = np.argsort(keys, kind="stable")
    starts = np.searchsorted(keys[order], np.arange(count + 1))
    return starts.astype(keys.dtype), order.astype(keys.dtype), others[order]


def sparse_product(
    values: np.ndarray, x: np.ndarray, starts: np.ndarray, columns: np.ndarray, order: np.ndarray | None
) -> np.ndarray:
    """A matrix in compressed rows times x, of shape (n, width).

    Row r has the entries from `starts[r]` up to `starts[r + 1]`. Entry k lies in column `columns[k]`, and has the
    value `values[order[k]]`, or `values[k]` without an order.
    """
    from scipy.sparse import csr_array

    matrix = csr_array((values if order is None else values[order], columns, starts), (len(starts) - 1, len(x)))
    return matrix @ x


def sampled_product(a: np.ndarray, b: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The elements of a @ b.T at (`rows`, `columns`)."""
    result = np.zeros(len(rows), a.dtype)
    for left, right in zip(a.T, b.T, strict=True):  # by columns, so that memory follows the entries
        result += left[rows] * right[columns]
    return result
