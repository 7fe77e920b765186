"""Downloading files, and keeping them in a cache."""

import hashlib
import http.client
import io
import os
import re
import sys
import urllib.parse
import urllib.request
import zipfile
from pathlib import Path
from typing import Any

from tqdm import tqdm

from autodiff import serialization

__all__ = ["download_url_to_file", "get_dir", "load_state_dict_from_url", "set_dir"]
# The start of a file's SHA-256 in its name, as in resnet18-f37072fd.pth.
HASH_REGEX = re.compile(r"-([a-f0-9]*)\.")
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**18
_folder: str | None = None


def _get_torch_home() -> str:
    caches = os.environ.get("XDG_CACHE_HOME", "~/.cache")
    return os.path.expanduser(os.environ.get("TORCH_HOME", os.path.join(caches, "torch")))


def get_dir() -> str:
    """The folder of the cache: that given to `set_dir`, or else $TORCH_HOME/hub, by default ~/.cache/torch/hub."""
    return os.path.join(_get_torch_home(), "hub") if _folder is None else _folder


def set_dir(d: str | os.PathLike) -> None:
    """Keep downloads in this folder from now on."""
    global _folder
    _folder = os.path.expanduser(d)


def download_url_to_file(
    url: str, dst: str | os.PathLike, hash_prefix: str | None = None, progress: bool = True
) -> None:
    """Fetch `url` to the path `dst`, which appears only if all has come, and its SHA-256 starts with `hash_prefix`."""
    request, digest, size = urllib.request.Request(url, headers={"User-Agent": "tapegrad"}), hashlib.sha256(), 0
    with (
        urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
        serialization.replacing(os.path.expanduser(dst)) as file,
    ):
        length = response.headers.get("Content-Length", "")
        expected = int(length) if length.isdecimal() else None
        with tqdm(total=expected, disable=not progress, unit="B", unit_scale=True) as bar:
            try:
                while chunk := response.read(_CHUNK_BYTES):
                    size += file.write(chunk)
                    digest.update(chunk)
                    bar.update(len(chunk))
            except http.client.HTTPException as error:
                raise ConnectionError(f"the download of {url} broke off after {size:,} bytes") from error
        if expected is not None and size < expected:
            raise ConnectionError(f"the download of {url} broke off after {size:,} of {expected:,} bytes")
        if not digest.hexdigest().startswith((hash_prefix or "").lower()):
            raise RuntimeError(
                f"invalid hash of {url}: it is {digest.hexdigest()}, and should start with {hash_prefix}"
            )


def _unpacked(path: Path) -> Any:
    """Some older weights were published as the only file in a zip archive."""
    with open(path, "rb") as file:
        if file.read(4) != b"PK\x03\x04" or not zipfile.is_zipfile(file):
            return path
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            is_plausible = len(entries) == 1 and entries[0].file_size < 20 * path.stat().st_size
            return io.BytesIO(archive.read(entries[0])) if is_plausible else path


def load_state_dict_from_url(
    url: str,
    model_dir: str | os.PathLike | None = None,
    map_location: serialization.MapLocation = None,
    progress: bool = True,
    check_hash: bool = False,
    file_name: str | None = None,
    weights_only: bool = True,
) -> Any:
    """`load` of the file at `url`, which is downloaded only if `model_dir`, by default in the cache, lacks it.

    With `check_hash`, a name such as model-1a2b3c4d.pth gives the start of the file's SHA-256. Unlike in PyTorch,
    the file can run no code unless `weights_only` is False.
    """
    name = file_name or os.path.basename(urllib.parse.urlparse(url).path)
    if name in ("", ".", ".."):
        raise ValueError(f"load_state_dict_from_url: {url} ends in no file's name, so give a file_name")
    path = Path(os.path.join(get_dir(), "checkpoints") if model_dir is None else model_dir).expanduser() / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        print(f"Downloading {url} to {path}", file=sys.stderr)
        found = HASH_REGEX.search(name) if check_hash else None
        download_url_to_file(url, path, found[1] if found else None, progress)
    return serialization.load(_unpacked(path), map_location, weights_only=weights_only)
