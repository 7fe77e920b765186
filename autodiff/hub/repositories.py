"""Models from a repository. Its hubconf.py has a function for each, and using one runs the repository's code."""

import builtins
import contextlib
import importlib.util
import re
import sys
import tempfile
import urllib.error
import zipfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from autodiff.hub.downloads import download_url_to_file, get_dir

__all__ = ["help", "list", "load"]
ARCHIVE_URL = "https://github.com/{owner}/{name}/archive/{ref}.zip"
# The owners whose repositories PyTorch runs without asking.
_TRUSTED_OWNERS = ("facebookresearch", "facebookincubator", "pytorch", "fairinternal")


def _check_trust(owner: str, name: str, is_cached: bool, trust_repo: bool | str | None) -> None:
    """Raise unless the user trusts the repository, and note that they do in the list that PyTorch keeps too."""
    listing, entry = Path(get_dir(), "trusted_list"), f"{owner}_{name}"
    is_known = is_cached or owner in _TRUSTED_OWNERS or (listing.exists() and entry in listing.read_text().split())
    if trust_repo is False or not (is_known or trust_repo is True):
        answer = ""
        with contextlib.suppress(EOFError, OSError):  # nobody is there to ask
            answer = input(f"Using {owner}/{name} runs its code. Do you trust it (y/N)? ")
        if answer.strip().lower() not in ("y", "yes"):
            raise PermissionError(f"hub: {owner}/{name} is not trusted. To run its code, pass trust_repo=True")
    if not is_known:
        with listing.open("a") as file:
            print(entry, file=file)


def _download(owner: str, name: str, refs: builtins.list[str], folder: Path) -> None:
    """Put the first of `refs` that exists in `folder`. What was there stays, unless the new files are whole."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        packed, unpacked = Path(scratch, "archive.zip"), Path(scratch, "files")
        for ref in refs:
            try:
                download_url_to_file(ARCHIVE_URL.format(owner=owner, name=name, ref=ref), packed, progress=False)
                break
            except urllib.error.HTTPError as error:
                error.close()
                if error.code != 404:
                    raise
        else:
            raise ValueError(f"hub: {owner}/{name} has no {' or '.join(refs)}. For a commit, pass skip_validation=True")
        with zipfile.ZipFile(packed) as archive:
            archive.extractall(unpacked)  # which drops any part of a name that would lead outside
        (top,) = unpacked.iterdir()
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        top.rename(folder)


def _cached(github: str, force_reload: bool, skip_validation: bool, trust_repo: Any, verbose: bool) -> Path:
    """The folder in the cache that holds "owner/name" or "owner/name:ref", downloaded if need be."""
    if not (match := re.fullmatch(r"([\w-][\w.-]*)/([\w.-]+)(?::([\w./+-]+))?", github)) or ".." in github:
        raise ValueError(
            f'hub: expected "owner/name" or "owner/name:ref", got {github!r}; a folder needs source="local"'
        )
    owner, name, ref = match.groups()
    Path(get_dir()).mkdir(parents=True, exist_ok=True)
    folders = [Path(get_dir(), f"{owner}_{name}_{x.replace('/', '_')}") for x in ([ref] if ref else ["main", "master"])]
    folder = next(filter(Path.is_dir, folders), folders[0])
    _check_trust(owner, name, folder.is_dir(), trust_repo)
    if force_reload or not folder.is_dir():
        # GitHub serves a fork's commits under the original's name too, but only its own branches and tags.
        refs = [ref] if ref and skip_validation else [f"refs/heads/{ref}", f"refs/tags/{ref}"]
        _download(owner, name, refs if ref else ["refs/heads/main", "refs/heads/master"], folder)
    elif verbose:
        print(f"Using the copy in {folder}", file=sys.stderr)
    return folder


@contextlib.contextmanager
def _hubconf(folder: str | Path) -> Iterator[ModuleType]:
    """A folder's hubconf.py. Inside the block, the modules beside it can be imported."""
    spec: Any = importlib.util.spec_from_file_location("hubconf", Path(folder, "hubconf.py"))
    sys.path.insert(0, str(folder))
    try:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        yield module
    finally:
        sys.path.remove(str(folder))


def _entry_point(hubconf: ModuleType, model: str) -> Any:
    if missing := [name for name in getattr(hubconf, "dependencies", ()) if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"hub: {hubconf.__file__} needs packages that are missing: {', '.join(missing)}")
    if not callable(function := getattr(hubconf, model, None)):
        raise RuntimeError(f"hub: {hubconf.__file__} has no function {model}")
    return function


def load(
    repo_or_dir: str,
    model: str,
    *args: Any,
    source: str = "github",
    trust_repo: bool | str | None = "check",
    force_reload: bool = False,
    verbose: bool = True,
    skip_validation: bool = False,
    **kwargs: Any,
) -> Any:
    """Call the function `model` of the hubconf.py at "owner/name[:ref]" on GitHub, or in a "local" folder.

    A repository that is new asks to be trusted, unless `trust_repo` is True. `ref` is a branch or a tag, or with
    `skip_validation` a commit.
    """
    if source.lower() not in ("github", "local"):
        raise ValueError(f'hub.load: source must be "github" or "local", got {source!r}')
    is_local = source.lower() == "local"
    folder = repo_or_dir if is_local else _cached(repo_or_dir, force_reload, skip_validation, trust_repo, verbose)
    with _hubconf(folder) as hubconf:
        return _entry_point(hubconf, model)(*args, **kwargs)


def list(
    github: str,
    force_reload: bool = False,
    skip_validation: bool = False,
    trust_repo: bool | str | None = "check",
    verbose: bool = True,
) -> builtins.list[str]:
    """The names that `load` takes as `model` for a repository."""
    with _hubconf(_cached(github, force_reload, skip_validation, trust_repo, verbose)) as hubconf:
        return sorted(name for name, value in vars(hubconf).items() if callable(value) and not name.startswith("_"))


def help(
    github: str,
    model: str,
    force_reload: bool = False,
    skip_validation: bool = False,
    trust_repo: bool | str | None = "check",
) -> str | None:
    """The docstring of one of a repository's models."""
    with _hubconf(_cached(github, force_reload, skip_validation, trust_repo, True)) as hubconf:
        return _entry_point(hubconf, model).__doc__
