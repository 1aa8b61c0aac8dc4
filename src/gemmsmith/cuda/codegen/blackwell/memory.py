"""What tensor memory holds: two buffers, each with every pass's accumulators, and then scales.

It has 128 lanes of 512 columns, each of 32 bits. An address has its lane in the upper 16 bits, and
its column in the lower.
"""

from __future__ import annotations

from gemmsmith.cuda.codegen.hopper.config import Pass

COLUMNS = 512
LANE = 1 << 16

BUFFERS = 2
ACCUMULATOR_BARRIERS = 2 * BUFFERS + 1
"""Each buffer is ready, and then drained. In the last place is the address of tensor memory."""

WORD_COLUMNS = 4
"""For a word of scales for each line of a tile."""


def scale_columns(product: Pass) -> int:
    """Each stage has its own, since nothing orders a copy after the products before it."""
    return 2 * product.atom.scale_words * WORD_COLUMNS
