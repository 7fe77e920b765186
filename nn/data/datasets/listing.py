"""The files in a folder, without what operating systems and editors leave among them."""

import os
from collections.abc import Iterator
from pathlib import Path

# In lower case. Names that start with a dot are clutter too.
_CLUTTER = {
    "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found", "thumbs.db",
    "ehthumbs.db", "desktop.ini", "icon\r",
}  # fmt: skip


def _entries(folder: str, above: tuple[Path, ...]) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and files. A link back to it, or to one `above` it, is left out."""
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER]
    inside = (*above, Path(folder).resolve())
    folders = [entry for entry in entries if (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir())]
    return (
        sorted(e.name for e in folders if not any(path.is_relative_to(Path(e).resolve()) for path in inside)),
        sorted({entry.name for entry in entries} - {entry.name for entry in folders}),
    )


def folders_in(folder: str | os.PathLike) -> list[str]:
    """The names of a folder's subfolders, in order."""
    return _entries(os.fspath(folder), ())[0]


def files_under(folder: str | os.PathLike) -> list[str]:
    """The paths of the files at any depth under a folder, in order of folder and then of name. Links are followed."""

    def walk(parent: str, above: tuple[Path, ...]) -> Iterator[tuple[str, list[str]]]:
        folders, files = _entries(parent, above)
        yield parent, files
        for name in folders:
            yield from walk(os.path.join(parent, name), (*above, Path(parent).resolve()))

    found = sorted(walk(os.fspath(folder), (Path(folder).absolute().parent.resolve(),)))
    return [os.path.join(parent, name) for parent, names in found for name in names]
