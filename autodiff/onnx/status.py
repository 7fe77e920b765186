"""Whether this thread is being traced for an export."""

import threading
from typing import Any


class _Running(threading.local):
    tracer: Any = None


running = _Running()


def is_in_onnx_export() -> bool:
    """Whether the code that asks is being traced by `export`."""
    return running.tracer is not None
