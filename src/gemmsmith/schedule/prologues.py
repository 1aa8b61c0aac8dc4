"""Pass: small kernels that only prepare a product's operands become its prologues.

Such are a norm, a scale, a cast or a quantisation of a few rows, and the first product of a
low-rank adapter. They compute and round exactly what they did by themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from gemmsmith.ir import CACHE_LINE
from gemmsmith.kernel.problem import Problem
from gemmsmith.kernel.prologues import PRIVATE, PreparedProduct
from gemmsmith.schedule.steps import Temporary, Work, buffers_of

_MOST_PROLOGUES = 4


def join_prologues(
    work: Sequence[Work],
    pool: Sequence[Temporary],
    first: int,
    is_prologue: Callable[[Problem, Problem], bool],
) -> list[Work]:
    """`pool` holds the temporaries, whose buffer numbers start at `first`."""
    users: dict[int, set[int]] = {}
    for place, kernel in enumerate(work):
        for buffer in buffers_of(kernel):
            users.setdefault(buffer, set()).add(place)

    def is_private(buffer: int, places: range) -> bool:
        return buffer >= first and all(place in places for place in users[buffer])

    done: list[Work] = []
    for place, product in enumerate(work):
        prologues: list[Problem] = []
        while done and isinstance(product, Problem) and len(prologues) < _MOST_PROLOGUES:
            last, together = done[-1], range(place - len(prologues) - 1, place + 1)
            if not (isinstance(last, Problem) and is_prologue(last, product)):
                break
            if not all(is_private(buffer, together) for buffer in last.written):
                break
            prologues.insert(0, last)
            done.pop()
        if prologues and isinstance(product, Problem):
            written = sorted({buffer for x in prologues for buffer in x.written})
            product = _prepared(prologues, product, ((x, pool[x - first].nbytes) for x in written))
        done.append(product)
    return done


def _prepared(
    prologues: Sequence[Problem], product: Problem, sizes: Iterable[tuple[int, int]]
) -> PreparedProduct:
    offsets, used = {}, 0
    for buffer, size in sizes:
        offsets[buffer], used = used, used + size + -size % CACHE_LINE

    def place_of(buffer: int) -> tuple[int, int]:
        return (PRIVATE, offsets[buffer]) if buffer in offsets else (buffer, 0)

    return PreparedProduct(tuple(prologues), product, used).with_views(lambda x: x.moved(place_of))
