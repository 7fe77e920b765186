"""Opens truncated, altered and lying files under a cap on memory: `python -m tests.files.fuzz ROUNDS [SEED]`.

Each must load, with every tensor inside its memory, or raise a LoadError. A cap on CPU time applies to each.
"""

import collections
import contextlib
import io
import pickle
import pickletools
import random
import resource
import signal
import sys
import zipfile

import numpy as np

import autodiff as ad
from autodiff.serialization import LoadError, save_pytorch
from tests.files.test_pytorch_files import assorted, oldest_format, repacked, written

NUMBERS = [-1, 0, 1, 2, 3, 5, 23, 24, 25, 255, 2**31, 2**40, 2**58, 2**62, 2**63, -(2**63), 2**200, 1.5, None, "a", ()]


def check_inside(value, seen):
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, ad.Tensor) and value.numel() and value.is_cpu:
        array = memory = np.asarray(value._array)
        while isinstance(getattr(memory, "base", None), np.ndarray) or hasattr(getattr(memory, "base", None), "base"):
            memory = memory.base
        (low, high), (start, end) = map(np.lib.array_utils.byte_bounds, (array, memory))
        assert start <= low <= high <= end and array.flags.aligned
    elif isinstance(value, dict | list | tuple) and len(seen) < 500:
        for item in value.values() if isinstance(value, dict) else value:
            check_inside(item, seen)


def outcome(content):
    signal.setitimer(signal.ITIMER_VIRTUAL, 10)  # which ends the process
    try:
        check_inside(ad.load(io.BytesIO(content)), set())
    except LoadError as error:
        assert len(str(error)) < 1000
        return "refused"
    return "loaded"


def altered(content, rng):
    content, at = bytearray(content), rng.randrange(len(content))
    match rng.randrange(4):
        case 0:
            del content[at : rng.choice([None, at + 1, at + 8])]
        case 1:
            content[at : at + 4] = rng.choice([b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", bytes(4)])
        case _:
            content[at] = rng.randrange(256)
    return bytes(content)


def with_lies(pickled, rng):
    """The pickle, with some numbers replaced, or some instructions by others of its own."""
    steps = list(pickletools.genops(pickled))
    parts = [pickled[a[2] : b[2]] for a, b in zip(steps, steps[1:], strict=False)] + [b"."]  # noqa: RUF007
    numbers = [i for i, (code, _, _) in enumerate(steps) if code.name.startswith("BININT")]
    for _ in range(rng.randint(1, 2)):
        if rng.random() < 0.7:
            parts[rng.choice(numbers)] = pickletools.optimize(pickle.dumps(rng.choice(NUMBERS), 2))[2:-1]
        else:
            parts[rng.randrange(len(parts))] = rng.choice(parts)
    return b"".join(parts)


def hostile_pickles():
    text = b"X" + (2**17).to_bytes(4, "little") + bytes(2**17) + b"q\x01"
    yield b"})" + b"\x85" * 500_000 + b"Ns."  # a key that is too deep to hash
    yield b"}N\x85" + b"2\x86" * 80 + b"Ns."  # one that is shallow, but has 2^80 leaves
    yield b"}N\x85" + b"2\x86" * 18 + b"q\x010(" + b"h\x01N" * 50_000 + b"u."  # one that is hashed again and again
    yield b"c_codecs\nencode\nq\x02" + text + b"(" + b"h\x02h\x01\x85R" * 50_000 + b"l."  # copies of one string
    yield b"c__builtin__\nbytearray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R."
    yield b"ctorch\nTensor\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R."
    yield b"cnumpy\nndarray\n\x8a\x06\x00\x00\x00\x00\x00\x01\x85R."
    yield from (code + (2**40).to_bytes(8, "little") + b"." for code in (b"\x8e", b"\x8d", b"\x95", b"\x96"))
    yield b"ctorch\nTensor\nN}U\x01aNs\x86b."  # sets an attribute of a class
    yield b"ctorch\nfloat32\n(K\x03U\x01>NNNK\x00K\x00K\x00tb."  # changes a shared dtype
    yield b"\x96\x01" + bytes(8) + b"\x98."  # a view of memory, which a later step could free
    yield b"ccollections\nOrderedDict\n)R)R."  # calls what it has made
    yield from (b"cos\ngetcwd\n)R.", b"(ios\ngetcwd\n.", b"U\x02osU\x06getcwd\x93)R.", b"cbuiltins\ngetattr\n.")
    yield b"ctorch._utils\n_rebuild_tensor_v2.__globals__\n."
    yield b"ctorch._tensor\n_rebuild_from_type_v2\n(c__builtin__\nbytearray\nctorch\nTensor\nJ\xff\xff\xff\x7f\x85}tR."


def main(rounds, seed=0):
    rng, counts = random.Random(seed), collections.Counter()
    values = list(assorted(ad, ["bool", "bfloat16", "uint16"]).values())
    values += [[np.ones((2, 2)), np.float32(1), ad.Size([2]), ad.nn.Parameter(ad.ones(1)), ad.ones(2)[1:]]]
    zipped, legacy = ([written(save_pytorch, x, is_zip).getvalue() for x in values] for is_zip in (True, False))
    pickles = [zipfile.ZipFile(io.BytesIO(content)).read("archive/data.pkl") for content in zipped]
    ad.save(values[:4], own := io.BytesIO())
    files = [*zipped, *legacy, oldest_format()[:4096], own.getvalue()]
    assert set(map(outcome, files)) == {"loaded"}
    bomb = repacked({"data/0": bytes(2**26)}, ad.ones(1), zipfile.ZIP_DEFLATED)
    with open("/proc/self/statm") as file:
        cap = int(file.read().split()[0]) * resource.getpagesize() + 2**28
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))

    assert outcome(bomb) == "refused"
    header = legacy[0][: legacy[0].index(b"\x80\x02]")]
    for pickled in hostile_pickles():
        assert outcome(repacked({"data.pkl": pickled})) == "refused", pickled[:80]
        assert outcome(header + pickled + b"].") == "refused", pickled[:80]
    # Harmless here, though Python's usual unpickler would reserve 64 GB for the first.
    assert outcome(repacked({"data.pkl": b"Nr\xff\xff\xff\xff."})) == "loaded"
    assert outcome(repacked({"data.pkl": b"]" * 20_000 + b"a" * 19_999 + b"."})) == "loaded"
    for content in (zipped[3], legacy[3]):
        assert {outcome(content[:length]) for length in range(len(content))} == {"refused"}
    for _ in range(rounds):
        counts[outcome(altered(rng.choice(files), rng))] += 1
        which = rng.randrange(len(values))
        for change in (altered, with_lies):
            with contextlib.suppress(IndexError):  # it has no numbers
                pickled = change(pickles[which], rng)
            counts[outcome(repacked({"data.pkl": pickled}, values[which]))] += 1
    assert counts["loaded"] and counts["refused"] > rounds
    print(dict(counts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
