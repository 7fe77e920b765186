"""Files in one folder for each class."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from .base import VisionDataset
from .image_files import IMAGE_ENDINGS, default_loader, readable
from .listing import files_under, folders_in

__all__ = ["DatasetFolder", "ImageFolder"]


class DatasetFolder(VisionDataset):
    """The files under `root/<class>/` that have one of the `extensions`, or pass `is_valid_file`, read by `loader`.

    `samples` lists their (path, label), and may be edited. Hidden files and folders are left out, at any depth.
    """

    def __init__(
        self,
        root: str | os.PathLike,
        loader: Callable[[str], Any],
        extensions: str | Sequence[str] | None = None,
        transform: Callable | None = None,
        target_transform: Callable | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(root, transform=transform, target_transform=target_transform)
        self.loader, self.extensions = loader, extensions
        self.classes, self.class_to_idx = self.find_classes(self.root)
        self.samples = self.make_dataset(
            self.root,
            class_to_idx=self.class_to_idx,
            extensions=extensions,
            is_valid_file=is_valid_file,
            allow_empty=allow_empty,
        )
        if loader is default_loader and type(self).__getitem__ is DatasetFolder.__getitem__:
            kept = set(readable((os.fspath(sample[0]) for sample in self.samples), type(self).__name__))
            self.samples = [sample for sample in self.samples if os.fspath(sample[0]) in kept]
        self.targets = [sample[1] for sample in self.samples]

    def find_classes(self, directory: str | os.PathLike) -> tuple[list[str], dict[str, int]]:
        """The classes' names and each one's label: by default the subfolders, numbered in order of name."""
        if not (classes := folders_in(directory)):
            raise FileNotFoundError(f"{type(self).__name__}: {directory} has no folders, one for each class")
        return classes, {name: label for label, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: str | os.PathLike,
        class_to_idx: dict[str, int],
        extensions: str | Sequence[str] | None = None,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[str, int]]:
        """The (path, label) of each file of the classes, in order of name."""
        if not class_to_idx:
            raise ValueError(f"make_dataset: class_to_idx must name a class, got {class_to_idx}")
        if (extensions is None) == (is_valid_file is None):
            raise ValueError("make_dataset: give either extensions or is_valid_file")
        endings = tuple(map(str.lower, [extensions] if isinstance(extensions, str) else extensions or ()))
        is_valid_file, samples = is_valid_file or (lambda path: path.lower().endswith(endings)), []
        for name, label in sorted(class_to_idx.items()):
            folder = os.path.join(os.path.expanduser(directory), name)
            paths = list(filter(is_valid_file, files_under(folder))) if os.path.isdir(folder) else []
            if not paths and not allow_empty:
                wanted = f"ends in one of {', '.join(endings)}" if endings else "passes is_valid_file"
                raise FileNotFoundError(f"{folder} has no file that {wanted}; allow_empty=True keeps such a class")
            samples += [(path, label) for path in paths]
        return samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, label = self.samples[index]
        return self._transformed(self.loader(path), label)


class ImageFolder(DatasetFolder):
    """The images under `root/<class>/`, as `default_loader` reads them. `imgs` is another name for `samples`."""

    def __init__(
        self,
        root: str | os.PathLike,
        transform: Callable | None = None,
        target_transform: Callable | None = None,
        loader: Callable[[str], Any] = default_loader,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        extensions = IMAGE_ENDINGS if is_valid_file is None else None
        super().__init__(root, loader, extensions, transform, target_transform, is_valid_file, allow_empty)
        self.imgs = self.samples
