"""Writing a file so that neither the old contents nor the new are lost, whatever interrupts."""

import contextlib
import os
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

# Seconds between tries. Windows replaces no file that is open, and a virus scanner opens each new one for a moment.
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1.0, 2.0)


def _replace(draft: Path, target: Path) -> None:
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(pause)
    draft.replace(target)


def _put_in_place(draft: Path, target: Path, spare: Path) -> None:
    """Rename a whole file to `target`; failing that, to `spare`."""
    try:
        _replace(draft, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            draft = draft.replace(spare)
        if not isinstance(error, OSError):
            raise
        raise OSError(
            error.errno,
            f"cannot replace {target}, which may be open in another program, or protected ({error.strerror}). "
            f"It is as it was, and the new file is kept as {draft}",
        ) from error


@contextlib.contextmanager
def replacing(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk, and never otherwise.

    If the system refuses that, the new file stays beside the old one, and the OSError names it.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device is written to, and a folder raises
        with open(path, "wb") as file:
            yield file
        return
    target, token = Path(path).resolve(), secrets.token_hex(4)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    draft = target.with_name(f".{target.name[:48]}.{token}.partial")
    try:
        with open(draft, "xb") as file:
            if target.is_file():
                with contextlib.suppress(OSError):  # a network share or a FAT disk may keep no modes
                    draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        with contextlib.suppress(OSError):
            draft.chmod(stat.S_IRUSR | stat.S_IWUSR)  # Windows deletes no read-only file
        draft.unlink(missing_ok=True)
        raise
    _put_in_place(draft, target, target.with_name(f"{target.stem[:32]}.{token}{target.suffix[:16]}"))
