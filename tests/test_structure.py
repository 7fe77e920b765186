"""The limits that keep the source readable. `make lint` checks its imports."""

import collections
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for package in ("autodiff", "nn", "optim") for path in (ROOT / package).rglob("*.py")]


def test_the_core_can_be_read_in_one_sitting():
    core = [path for path in SOURCES if path.parent == ROOT / "autodiff" / "core"]
    assert 0 < sum(len(path.read_text(encoding="utf-8").splitlines()) for path in core) < 1600


def test_no_folder_holds_more_than_twenty_modules():
    counts = collections.Counter(path.parent for path in SOURCES if path.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > 20} == {}
