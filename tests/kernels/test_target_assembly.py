"""The inner loops that LLVM makes for NEON, read on any host."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

N1, M1 = ("aarch64-unknown-linux-gnu", "neoverse-n1"), ("arm64-apple-darwin23.0.0", "apple-m1")
TILES = {
    "strides": [(6, 4), (4, 4), (2, 4), (1, 4), (6, 3), (2, 3), (8, 2), (4, 2), (1, 2), (8, 1), (3, 1)],
    "depthwise": [(5, 4), (3, 4), (6, 3), (3, 3), (6, 2), (3, 2), (8, 1), (3, 1)],
}
TILES["tables"] = TILES["strides"]
# Linux writes `fmla v0.4s, v1.4s, v2.s[0]` where Apple writes `fmla.4s v0, v1, v2[0]`.
ON_VECTORS, BY_LANE = r"^f\w+.*\.(4s|2d)\b", r"^fmla.*\[\d\]"
ON_SCALARS = r"^f(add|sub|mul|div|n?madd|n?msub|sqrt|max|min)\w*\s+[sd]\d"
MOVES_A_LANE = r"^(ld1|st1|mov|ins)\b.*\[\d\]"
BRANCH = r"^(b\.\w+|[ct]bn?z)\s"


@pytest.fixture(scope="module", params=[N1, pytest.param(M1, marks=pytest.mark.large)], ids=["neoverse-n1", "apple-m1"])
def assembly(request):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    command = [sys.executable, "-m", "tests.kernels.neon", *request.param]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))


def matching(pattern, lines):
    return [line for line in lines if re.search(pattern, line)]


def inner_loops(text):
    """The instructions of each innermost loop that computes on vectors, found from LLVM's comments.

    Blocks that call the C library are left out: they run only for huge angles and quotients.
    """
    loops, innermost = defaultdict(list), []
    for block in re.split(r"\n(?=\.?LBB\d+_\d+:|(?://|;) %bb\.\d+:)", text):
        if "This Inner Loop Header" in block:
            innermost.append(re.search(r"BB\d+_\d+", block)[0])
        header = re.search(r"in Loop: Header=(\w+)", block) or re.match(r"\.?L(BB\d+_\d+)", block)
        lines = re.findall(r"^\t([a-z].*)", block, re.MULTILINE)
        if header and not matching(r"^blr?\s", lines):
            loops[header[1]] += lines
    return [loops[header] for header in innermost if matching(ON_VECTORS, loops[header])]


@pytest.mark.parametrize("form", TILES)
def test_the_tile_keeps_its_sums_in_registers(assembly, form, dtype):
    loops = inner_loops(assembly[f"{form} {dtype}"])
    # One loop for each tile, and those of one vector again for the columns that do not fill it.
    wanted = [rows * vectors for rows, vectors in TILES[form]] + [8, 3]
    assert sorted(len(matching(ON_VECTORS, loop)) for loop in loops) == sorted(wanted)
    for loop in loops:
        assert not matching(rf"Spill|Reload|\[sp|{ON_SCALARS}", loop) and len(matching(BRANCH, loop)) == 1
        assert matching(ON_VECTORS, loop) == matching("^fmla" if form == "depthwise" else BY_LANE, loop)
    assert len([loop for loop in loops if matching(MOVES_A_LANE, loop)]) <= 2


def test_vector_functions_have_no_scalar_tails_and_spill_nothing(assembly):
    names = [name for name in assembly if name.split()[0] not in {*TILES, "conj"}]
    assert {"exp float32", "tanh float64", "erf float32", "log float64"} <= {*names}
    for name in names:
        (loop,) = inner_loops(assembly[name])
        assert not matching(f"{ON_SCALARS}|{MOVES_A_LANE}", loop), name
        # The gamma functions keep a series and a sine in flight for negative arguments, in too few registers.
        assert len(matching("Spill", loop)) <= (2 if "gamma" in name else 0), name


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "erfc", "log", "sin"])
def test_common_functions_keep_their_coefficients_in_registers(assembly, name):
    """Longer ones, such as erf and pow, have more coefficients than NEON has registers."""
    (loop,) = inner_loops(assembly[f"{name} float32"])
    assert len(matching(r"^ld", loop)) == 1
