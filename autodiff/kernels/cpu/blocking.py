"""The sizes that follow from the target's record: register tiles, and the blocks that stay in a core's caches.

The proportions were measured with 48 KB of L1 and 1 MB of L2. Planners pass blocks to kernels as arguments: a kernel
that read one from here would compile one machine's caches into code that others load.
"""

import math

from autodiff.kernels.cpu.simd.target import TARGET

# Register tiles as (rows, vectors), widest and then tallest first.
TILES = {
    32: ((6, 4), (4, 4), (2, 4), (1, 4), (6, 3), (2, 3), (8, 2), (4, 2), (1, 2), (8, 1), (3, 1)),
    16: ((6, 2), (4, 2), (2, 2), (1, 2), (8, 1), (3, 1)),
}[TARGET.registers]
# The channelwise form waits on a load for each multiplication, so fewer shapes serve as well, and compile sooner.
# NEON must load into registers, which leaves too few for a sixth row.
CHANNELWISE_TILES = {
    32: ((5 if TARGET.is_arm else 6, 4), (3, 4), (6, 3), (3, 3), (6, 2), (3, 2), (8, 1), (3, 1)),
    16: ((6, 2), (3, 2), (1, 2), (8, 1), (3, 1)),
}[TARGET.registers]
# Those of dot products, as (rows, columns): each sum is a vector along the depth.
DOT_TILES = (4 if TARGET.registers == 32 else 2, 4), (1, 4)

# Smaller blocks would not repay their overhead, and a virtual machine may report a whole chip's cache as each core's.
_L2_BYTES = min(max(TARGET.l2_bytes, 256 << 10), 4 << 20)


def _side(for_one_megabyte: int, unit: int) -> int:
    """The side of a block whose area grows with the L2 cache, as a multiple of `unit`."""
    return round(for_one_megabyte * math.sqrt(_L2_BYTES / (1 << 20)) / unit) * unit


# A product runs in blocks of this depth, height and width, so that both operands stay in the L2 cache.
DEPTH_BLOCK = COLUMN_BLOCK = _side(384, 96)
ROW_BLOCK = _side(96, 24)

# Direct convolution: the weights and the images that share the L2 cache.
CONV_SLAB_BYTES = _L2_BYTES * 5 // 16
CONV_IMAGE_BYTES = _L2_BYTES // 4
# A layer with fewer bytes of images is likely to find them in the cache.
READ_AHEAD_BYTES = _L2_BYTES
# With so many channels on Winograd's wider side, only a block of this many tiles fits the L2 cache beside the slab.
WINOGRAD_MIDDLING_CHANNELS = range(_side(32, 8), _side(64, 16) + 1)
WINOGRAD_MIDDLING_TILES = _side(24, 8)

# A thread with few samples, and more recurrent weights than this for each, waits on memory.
WEIGHT_BYTES_PER_SAMPLE = _L2_BYTES // 4
# Above this size of one thread's gates, the time loop prefetches the next step's.
PREFETCHED_GATE_BYTES = _L2_BYTES // 2

# Softmax takes this many elements through all its stages while they are in the L1 cache.
SOFTMAX_BLOCK = TARGET.l1_bytes // 12
