"""Folders of images as laptops, phones and microscopes leave them."""

import os
import struct
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import nn
import optim
from nn.data import DataLoader, datasets, save_image
from nn.data import transforms as T
from nn.data.datasets import DatasetFolder, ImageFolder, default_loader

COLOURS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype="u1")
DEEP = np.random.default_rng(1).integers(65536, size=(6, 10, 3), dtype="u2")
PHOTO = Image.fromarray(COLOURS)


def fill(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        PHOTO.save(root / name, Image.registered_extensions().get(Path(name).suffix.lower(), "png"))
    return root


def listed(dataset):
    return [(Path(path).relative_to(dataset.root).as_posix(), label) for path, label in dataset.samples]


def test_images_load_with_their_classes(tmp_path):
    dataset = ImageFolder(fill(tmp_path, "dog/b.png", "cat/deep/a.PNG"), T.ToTensor())
    images, labels = next(iter(DataLoader(dataset, 2)))
    assert (dataset.class_to_idx, labels.tolist()) == ({"cat": 0, "dog": 1}, [0, 1])
    save_image(images[1], tmp_path / "again.png")
    np.testing.assert_array_equal(Image.open(tmp_path / "again.png"), COLOURS)


@pytest.mark.parametrize("options", [{}, {"is_valid_file": lambda path: True}])
def test_clutter_is_left_out_at_any_depth(tmp_path, options):
    wanted = ["cat/a.JPG", "cat/b.gif", "cat/c.WebP", "cat/d.jfif", "cat/x/e.png"]
    clutter = ["cat/._a.JPG", "cat/x/.git/f.png", "cat/x/__MACOSX/e.png", "cat/@eaDir/a.jpg", "cat/Thumbs.db"]
    clutter += ["__MACOSX/cat/a.png", ".ipynb_checkpoints/a.png", "$RECYCLE.BIN/a.png", "cat/.DS_Store"]
    dataset = ImageFolder(fill(tmp_path / ".cache", *wanted, *clutter), **options)
    assert listed(dataset) == [(name, 0) for name in wanted]
    assert {(picture.mode, picture.size) for picture, _ in dataset} == {("RGB", (10, 6))}


def test_links_are_followed_but_not_round_in_circles(tmp_path):
    root = fill(tmp_path, "set/cat/a.png", "elsewhere/b.png") / "set"
    links = {"dog": "elsewhere", "dog/back": "set", "cat/up": "set", "cat/same": "set/cat", "all": "set"}
    for link, target in (links | {"cat/c.png": "elsewhere/b.png", "cat/knot": "set/cat/knot"}).items():
        (root / link).symlink_to(tmp_path / target)
    assert listed(ImageFolder(root)) == [("cat/a.png", 0), ("cat/c.png", 0), ("dog/b.png", 1)]


@pytest.mark.parametrize("name", ["P.png", "RGBA.png", "LA.png", "1.bmp", "CMYK.tif", "LA.tif"])
def test_every_mode_becomes_rgb(tmp_path, name):
    image = PHOTO.convert((path := tmp_path / name).stem)
    image.save(path, **({"transparency": bytes(range(200))} if image.mode == "P" else {}))
    np.testing.assert_array_equal(default_loader(path), image.convert("RGB"))


def test_ink_on_a_clear_ground_stays_visible(tmp_path):
    Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255]]])).save(tmp_path / "a.png")
    assert np.array(default_loader(tmp_path / "a.png")).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("ending", ["jpg", "png", "gif", "webp", "tif", "bmp"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_file_that_was_cut_short_is_named(tmp_path, ending, share):
    path = fill(tmp_path, f"cat/a.{ending}") / f"cat/a.{ending}"
    PHOTO.resize((100, 60)).save(path)
    os.truncate(path, int(share * path.stat().st_size))
    with pytest.raises(OSError, match=rf"cannot read the image .*a\.{ending}"):
        ImageFolder(tmp_path)[0]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("ending", ["png", "tif"])
def test_pictures_are_upright(tmp_path, orientation, ending):
    grey = PHOTO.convert("L")
    grey.getexif()[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(grey))
    for dtype in np.uint8, np.uint16:
        Image.fromarray(np.array(grey, dtype)).save(tmp_path / f"a.{ending}", exif=grey.getexif())
        picture = default_loader(tmp_path / f"a.{ending}")
        # Code that turns pictures itself must find nothing left to do.
        picture = ImageOps.exif_transpose(picture) if dtype == np.uint8 else picture
        np.testing.assert_array_equal(np.array(picture)[..., 0], expected)


@pytest.mark.parametrize("name", ["b.HEIC", "b.dng"])
def test_a_format_that_cannot_be_read_is_not_skipped(tmp_path, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    (fill(tmp_path, "cat/a.jpg") / "cat" / name).touch()
    with pytest.raises(ValueError, match=name):
        ImageFolder(tmp_path)
    assert len(ImageFolder(tmp_path, loader=str)) == 2
    assert listed(ImageFolder(fill(tmp_path, "cat/b.jpg"))) == [("cat/a.jpg", 0), ("cat/b.jpg", 0)]


@pytest.mark.parametrize("ending", ["png", "tif", "pnm"])
@pytest.mark.parametrize("levels", [DEEP, DEEP[..., :1]])
def test_sixteen_bits_are_kept(tmp_path, ending, levels):
    (tmp_path / "cell").mkdir()
    cv2.imwrite(tmp_path / "cell" / f"a.{ending}", levels[..., ::-1])
    image, _ = ImageFolder(tmp_path, T.ToTensor())[0]
    np.testing.assert_allclose(image.permute(1, 2, 0), np.broadcast_to(levels, DEEP.shape) / 65535, rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "zlib"}, {"bigtiff": True}])
@pytest.mark.parametrize(
    "levels",
    [DEEP[..., 0].astype(dtype) for dtype in ("i1", "i2", "u2", "i4", "f4", "f8")]
    + [DEEP[..., 0].astype("u4") * 65535, DEEP.astype("f4") - 0.5],
    ids=lambda levels: levels.dtype.name,
)
def test_measurements_keep_their_values(tmp_path, levels, options):
    tifffile.imwrite(tmp_path / "a.tif", levels, photometric="rgb" if levels.ndim == 3 else "minisblack", **options)
    np.testing.assert_array_equal(
        default_loader(tmp_path / "a.tif"), np.broadcast_to(np.atleast_3d(levels), DEEP.shape)
    )


@pytest.mark.parametrize(
    ("levels", "options", "message"),
    [
        (DEEP, {"photometric": "minisblack"}, "a stack of 6 pages"),
        (DEEP.astype("f8"), {"photometric": "minisblack"}, "a stack of 6 pages"),
        (DEEP, {"photometric": "minisblack", "planarconfig": "contig"}, "3 channels"),
        (DEEP.T, {"photometric": "rgb", "planarconfig": "separate"}, "not interleaved"),
    ],
)
def test_a_stack_is_not_taken_for_its_first_plane(tmp_path, levels, options, message):
    tifffile.imwrite(tmp_path / "a.tif", levels, **options)
    with pytest.raises(OSError, match=rf"a\.tif.*{message}"):
        default_loader(tmp_path / "a.tif")


def test_previews_and_later_frames_are_passed_over(tmp_path):
    PHOTO.save(tmp_path / "a.tif", save_all=True, append_images=[PHOTO.resize((5, 3))])
    PHOTO.save(tmp_path / "a.gif", save_all=True, append_images=[ImageOps.invert(PHOTO)])
    for name in "a.tif", "a.gif":
        np.testing.assert_array_equal(default_loader(tmp_path / name), COLOURS)


def test_overrides_do_what_they_do_in_torchvision(tmp_path, torchvision):
    fill(tmp_path, "10/a.png", "10/a-b/c.png", "10/a/c.png", "2/a.png", "2/b.png", "2/c.npy", "junk/a.png")

    def results(lib):
        class Numbered(lib.ImageFolder):
            def find_classes(self, directory):
                return ["2", "7", "10"], {"2": 2, "7": 7, "10": 10}

        class Halved(lib.ImageFolder):
            def make_dataset(self, *args, **options):
                return super().make_dataset(*args, **options)[::2]

        edited = lib.ImageFolder(tmp_path, loader=str)
        edited.imgs.pop()
        edited.samples = [(path, -label) for path, label in edited.samples[1:]]
        edited.transform = len
        made = [Numbered(tmp_path, loader=str, allow_empty=True), Halved(tmp_path, loader=str), edited]
        made.append(lib.DatasetFolder(tmp_path, str, (".npy",), target_transform=float, allow_empty=True))
        return [(list(data), data.classes, data.class_to_idx, data.targets) for data in made]

    assert results(datasets) == results(torchvision.datasets)
    with pytest.raises(FileNotFoundError, match=r"10 has no file that ends in one of \.npy"):
        DatasetFolder(tmp_path, str, ".npy")


def test_a_photograph_turns_once_despite_a_tag_of_the_wrong_type(tmp_path):
    turn, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turn + resolution_as_text + bytes(4)
    PHOTO.save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(ImageOps.exif_transpose(default_loader(tmp_path / "a.png")), np.rot90(COLOURS, -1))


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_damaged_exif_leaves_a_picture_as_it_is_stored(tmp_path, name):
    PHOTO.save(tmp_path / name, exif=b"Exif\0\0not a header", lossless=True)
    np.testing.assert_array_equal(default_loader(tmp_path / name), COLOURS)


def test_fit_refuses_validation_whose_labels_have_shifted(tmp_path):
    fill(tmp_path, "train/cat/a.png", "train/dog/a.png", "val/dog/a.png")
    model = nn.Sequential(nn.Flatten(), nn.Linear(COLOURS.size, 2))

    def fit():
        train, val = (
            DataLoader(ImageFolder(tmp_path / part, T.ToTensor(), allow_empty=True)) for part in ("train", "val")
        )
        return nn.fit(
            model, train, nn.CrossEntropyLoss(), optim.SGD(model.parameters()), validation=val, progress=False
        )

    with pytest.raises(ValueError, match="'dog' has the label 1 in training, but 0 in validation"):
        fit()
    (tmp_path / "val" / "cat").mkdir()
    assert len(fit()["val_loss"]) == 1
