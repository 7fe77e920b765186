"""Object files on disk. A file that is missing, damaged or cannot be written only costs a compilation."""

import contextlib
import functools
import hashlib
import os
import sys
import time
import uuid
from pathlib import Path

_DAY = 24 * 3600
_KEPT_DAYS = 30
_KEPT_FILES = 2000
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class Cache:
    """The files of one compiler and one CPU, whose hash names their folder."""

    def __init__(self, compiler: str) -> None:
        shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tapegrad")
        # No shell expands the variables of a Dockerfile. Without a home, a folder named ~ would be a trap to delete.
        root = Path(os.path.expanduser(os.environ.get("TAPEGRAD_CACHE") or shared))
        self.folder = Path(os.devnull if root.parts[:1] == ("~",) else root, compiler[:16]).absolute()
        self.has_lost_code = False

    def read(self, symbol: str) -> bytes | None:
        """The object code that defines `symbol`, if it is stored whole."""
        path = self.folder / f"{symbol}.o"
        try:
            stored, age = path.read_bytes(), time.time() - path.stat().st_mtime
        except OSError:
            return None
        if age > _DAY:
            with contextlib.suppress(OSError):
                os.utime(path)
        code = stored[:-_CHECKSUM_BYTES]
        return code if stored[-_CHECKSUM_BYTES:] == _checksum(symbol, code) else None

    def write(self, symbol: str, code: bytes) -> None:
        """Store object code, if there is room and permission. Other processes see the whole file or none."""
        draft = self.folder / f"{symbol}.{uuid.uuid4().hex}"
        try:
            self.folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            with open(draft, "wb", opener=functools.partial(os.open, mode=0o644)) as file:
                file.write(code + _checksum(symbol, code))
            draft.replace(draft.with_suffix(".o"))
        except OSError as error:
            self.has_lost_code = True
            with contextlib.suppress(OSError):
                draft.unlink()
            _say_once(
                f"cannot keep kernels in {self.folder} ({error.strerror}); TAPEGRAD_CACHE can name another folder"
            )

    @functools.cache  # noqa: B019
    def announce(self) -> None:
        """Tell the user why this run waits, and make room: once, before the first compilation."""
        _say_once(f"compiling kernels for this CPU; later runs load them from {self.folder}")
        # The folders may be closed to this user, or another process may be pruning them too.
        with contextlib.suppress(OSError):
            self.prune()

    def prune(self) -> None:
        """Delete the files of any version that no run has read for a month, and the folders that this empties."""
        for folder in self.folder.parent.glob("[0-9a-f]" * 16):
            paths = [*folder.rglob("tapegrad_*")]
            # A container's files are as old as its image, and this run may yet need them.
            if folder == self.folder and len(paths) <= _KEPT_FILES:
                continue
            for path in paths:
                with contextlib.suppress(OSError):
                    if time.time() - path.stat().st_mtime > _KEPT_DAYS * _DAY:
                        path.unlink()
                        for parent in path.relative_to(folder.parent).parents[:-1]:
                            (folder.parent / parent).rmdir()


def _checksum(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


_said: set[str] = set()


def _say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        # The stream may be closed, or a log on the same full disk.
        with contextlib.suppress(OSError, ValueError):
            print(f"tapegrad: {message}", file=sys.stderr)
