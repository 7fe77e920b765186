"""The three formats of `torch.save`. The message of a LoadError here is to follow the file's name.

Since version 1.6, a file is a zip archive of the pickle `data.pkl` and of a record `data/KEY` for each storage. Before
that, it was five pickles in a row, followed by the storages. The oldest, in which some published weights still come, is
a tar archive.
"""

import io
import itertools
import pickle
import struct
import tarfile
import zipfile
import zlib
from typing import Any

import numpy as np

from autodiff.serialization.pickles import names
from autodiff.serialization.pickles.tensors import (
    Rebuilder,
    StorageType,
    Stored,
    Survey,
    TensorUnpickler,
    trusting_unpickler,
)
from autodiff.serialization.pickles.unpickler import DAMAGE, Unpickler, require
from autodiff.serialization.sources import LoadError, Source, fill

# PyTorch compresses nothing, but an archive may have been packed again. It may unpack to this many times its size.
_MAX_EXPANSION, _FREE_EXPANSION_BYTES = 20, 2**21
_ARCHIVE_DAMAGE: tuple[type[Exception], ...] = (*DAMAGE, zipfile.BadZipFile, tarfile.TarError, zlib.error)


class _Zip:
    """The records of a zip archive, by their names inside its one folder."""

    def __init__(self, source: Source) -> None:
        self._source, self._archive = source, zipfile.ZipFile(source.file)
        entries = sorted(self._archive.infolist(), key=lambda entry: entry.header_offset)
        pickles = sorted((entry.filename for entry in entries if f"/{entry.filename}".endswith("/data.pkl")), key=len)
        if not pickles:
            advice = "read it with np.load" if entries and entries[0].filename.endswith(".npy") else "unpack it first"
            raise LoadError(f"is a zip archive that torch.save did not write; {advice}")
        self.entries = {entry.filename.removeprefix(pickles[0].removesuffix("data.pkl")): entry for entry in entries}
        if "constants.pkl" in self.entries:
            raise LoadError("is a TorchScript program, which only PyTorch runs. There, save its state_dict()")
        self.size = sum(entry.file_size for entry in entries)
        if self.size > _MAX_EXPANSION * source.end + _FREE_EXPANSION_BYTES:
            raise LoadError(f"would unpack to {self.size:,} bytes, too many for its size. Save it without compression")
        # Records that overlapped would be tensors that share memory unknown to the tape.
        starts = [entry.header_offset for entry in entries] + [source.end]
        self._limits = {id(entry): limit for entry, limit in zip(entries, starts[1:], strict=True)}

    def record(self, name: str) -> np.ndarray:
        """The bytes of a record. Their checksum is compared, unless they are a mapped storage."""
        require(name in self.entries, f"it lacks the record {name[:99]}")
        entry = self.entries[name]
        header = self._source.array(30, entry.header_offset).tobytes()
        require(header.startswith(b"PK\x03\x04"), f"the record {name} is not where it should be")
        start = entry.header_offset + len(header) + sum(struct.unpack("<HH", header[26:]))
        require(start + entry.compress_size <= self._limits[id(entry)], f"the record {name} runs into the next")
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            with self._archive.open(entry) as file:
                return fill(file, entry.file_size)  # type: ignore[arg-type]
        require(entry.compress_type == zipfile.ZIP_STORED, f"the record {name} has an unknown compression")
        content = self._source.array(entry.compress_size, start)
        # PyTorch can be told to write no checksums, and then writes 0.
        if entry.CRC and (self._source.mapping is None or not name.startswith("data/")):
            require(zlib.crc32(content.data) == entry.CRC, f"the record {name} does not match its checksum")
        return content


def _storage_id(pid: Any) -> tuple[np.dtype, str, str, int]:
    """The dtype, key, device and bytes of the storage that a persistent id names."""
    match pid:
        case ("storage", StorageType(dtype), str(key), str(location), int(count), *_) if count >= 0:
            return dtype, key, location, count * dtype.itemsize
    raise LoadError("is damaged: it refers to something that is no storage")


def _part(whole: Stored, offset: Any, count: Any) -> Stored:
    """Before version 0.4, a storage could be a part of another."""
    start, stop = offset * whole.element.itemsize, (offset + count) * whole.element.itemsize
    require(0 <= start <= stop <= len(whole.content), "a storage reaches beyond the one that it is a part of")
    return Stored(whole.content[start:stop], whole.element, whole.location)


def _count(source: Source) -> int:
    return int.from_bytes(source.array(8).tobytes(), "little")


class Reader:
    """Reads one file. With a `pickle_module`, the file is trusted, and that module's unpickler runs what it names."""

    def __init__(self, source: Source, map_location: Any, pickle_module: Any, options: dict[str, Any]) -> None:
        self._source = source
        self._size, self._rebuilder = self._source.end, Rebuilder(map_location)
        self._pickle_module, self._options = pickle_module, {"encoding": "utf-8"} | options
        # Errors of a trusted file's own code are left as they are.
        self._running_trusted = False

    def read(self, kind: str) -> Any:
        """The saved object, in a file of the `kind` "zip", "legacy" or "tar"."""
        try:
            return getattr(self, f"_read_{kind}")()
        except LoadError:
            raise
        except _ARCHIVE_DAMAGE as error:
            if self._running_trusted and not isinstance(error, pickle.UnpicklingError | EOFError):
                raise
            raise LoadError(f"is damaged or cut short: {type(error).__name__}: {str(error)[:300]}") from error

    def _unpickle(self, file: Any, persistent_load: Any) -> Any:
        if self._pickle_module is None:
            unpickler = TensorUnpickler(file, self._size, self._rebuilder, **self._options)
        else:
            unpickler = trusting_unpickler(file, self._rebuilder, self._pickle_module, **self._options)
            self._running_trusted = True
        unpickler.persistent_load = persistent_load  # type: ignore[method-assign]
        try:
            return unpickler.load()
        finally:
            # They refer to each other, and would keep the tensors until the next collection.
            vars(unpickler).clear()
            vars(self._rebuilder).clear()

    def _plain(self) -> Any:
        """The next pickle in the file, which may name only storage types."""
        unpickler = Unpickler(self._source, self._size)
        unpickler.names |= {name: pair for name, pair in self._rebuilder.names.items() if name.endswith("Storage")}
        return unpickler.load()

    def _read_zip(self) -> Any:
        archive, storages = _Zip(self._source), {}
        self._size, order = archive.size, "<"
        if "byteorder" in archive.entries:
            order = {b"little": "<", b"big": ">"}[archive.record("byteorder")[:9].tobytes()]

        def persistent_load(pid: Any) -> Stored:
            dtype, key, location, size = _storage_id(pid)
            if key not in storages:
                storages[key] = Stored(archive.record(f"data/{key}"), dtype, location, order)
            stored = storages[key]
            require(len(stored.content) == size, f"the record data/{key} does not have the size of its storage")
            require(stored.element == dtype or not size, f"the record data/{key} has two dtypes")
            return stored if size else Stored(stored.content, dtype, location)

        return self._unpickle(io.BytesIO(archive.record("data.pkl").tobytes()), persistent_load)

    def _skip_legacy_header(self) -> None:
        try:
            is_legacy = Survey(self._source, self._size).load() == names.MAGIC_NUMBER
        except DAMAGE:
            is_legacy = False
        if not is_legacy:
            raise LoadError("is damaged, or a pickle that torch.save did not write. If you trust it, use pickle.load")
        require(self._plain() == names.LEGACY_VERSION, "it has an unknown version")
        self._plain()  # tells of the writer's machine, but the storages are always little-endian

    def _read_legacy(self) -> Any:
        source, storages = self._source, {}
        self._skip_legacy_header()
        # The storages come last, and only the pickle tells how large their elements are. So it is read twice.
        start = source.file.tell()
        with source.stream() as stream:
            (survey := Survey(stream, self._size)).load()
        pickled = source.array(source.file.tell() - start, start).tobytes()
        ids = [_storage_id(pid) for pid in survey.persistent_ids if pid[0] != "module"]
        layouts = {key: (dtype, location, size) for dtype, key, location, size in ids}
        for key in self._plain():
            dtype, location, size = layouts[key]
            require(_count(source) * dtype.itemsize == size, "a storage does not have the size that it should")
            storages[key] = Stored(source.array(size, alignment=dtype.itemsize), dtype, location)

        def persistent_load(pid: Any) -> Any:
            if pid[0] == "module":  # a class, with its source
                return pid[1]
            dtype, key, location, size = _storage_id(pid)
            if not size:
                return Stored(storages[key].content, dtype, location)
            require(storages[key].element == dtype, "a storage has two dtypes")
            if pid[5] is None:
                return storages[key]
            return storages.setdefault(pid[5][0], _part(storages[key], *pid[5][1:]))

        return self._unpickle(io.BytesIO(pickled), persistent_load)

    def _read_tar(self) -> Any:
        source = self._source
        objects: dict[int, Any] = {}  # storages and tensors, by their keys
        with tarfile.open(fileobj=source.file, mode="r:") as archive:
            starts = {member.name: member.offset_data for member in itertools.islice(archive, 4)}
        source.file.seek(starts["storages"])
        for _ in range(self._plain()):
            key, location, (dtype,) = self._plain()
            objects[key] = Stored(source.array(_count(source) * dtype.itemsize), dtype, location)
        for key, whole, offset, count in self._plain():
            objects[key] = _part(objects[whole], offset, count)
        source.file.seek(starts["tensors"])
        for _ in range(self._plain()):
            key, storage, _ = Survey(source, self._size).load()
            ndim = _count(source) % 2**32
            *layout, offset = source.array(8 * (2 * ndim + 1)).view("<i8").tolist()
            shape, strides = (layout[:ndim], layout[ndim:]) if ndim else ([0], [1])
            objects[key] = self._rebuilder.tensor(objects[storage], offset, shape, strides)
        source.file.seek(starts["pickle"])
        return self._unpickle(source, lambda pid: pid[0] if type(pid) is tuple else objects[int(pid)])

    def unsafe_globals(self, kind: str) -> list[str]:
        """The names in the file's pickle that the allow-list lacks."""
        if kind == "zip":
            survey = Survey(io.BytesIO(_Zip(self._source).record("data.pkl").tobytes()), self._size)
        else:
            self._skip_legacy_header()
            survey = Survey(self._source, self._size)
        survey.load()
        return [name for name in survey.globals if name not in survey.names and name not in survey.users_names]
