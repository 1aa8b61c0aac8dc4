"""What each warp knows about the ends of `tcgen05` operations, as vector clocks.

An access is judged by what its warp has been told through barriers, and not by what happens to
have run, so a missing wait shows in any schedule.
"""

from __future__ import annotations

from collections import Counter, deque

from gemmsmith.cuda.simulator.memory import Array
from gemmsmith.cuda.simulator.shared import SharedMemory


class Queue:
    """Operations that end in order: a thread's products and copies, or a warp's loads or stores.

    They hold the shared memory that they read until some warp learns of their end.
    """

    def __init__(self, kind: str) -> None:
        self.kind, self.issued, self.ended = kind, 0, 0
        self._holds: deque[tuple[int, SharedMemory, Array]] = deque()

    def hold(self, shared: SharedMemory, places: Array, thread: int | None) -> Array:
        """The bytes that its latest operation reads."""
        self._holds.append((self.issued, shared, places))
        return shared.hold(places, thread)

    def end(self, count: int) -> None:
        self.ended = max(self.ended, count)
        while self._holds and self._holds[0][0] <= count:
            _, shared, places = self._holds.popleft()
            shared.release(places)


Clock = Counter[Queue]
"""How many operations of each queue have ended. `|` joins two."""


class Ordering:
    """Barriers carry what a warp has `heard`. Its own operations come after what it has `fenced`.

    `tcgen05.fence` takes knowledge from either to the other.
    """

    def __init__(self, threads: int) -> None:
        self.heard = [Clock() for _ in range(0, threads, 32)]
        self.fenced = [Clock() for _ in range(0, threads, 32)]

    def told_by(self, threads: Array) -> Clock:
        clock = Clock()
        for warp in warps_of(threads):
            clock |= self.heard[warp]
        return clock

    def tell(self, threads: Array, clock: Clock) -> None:
        for queue, count in clock.items():
            queue.end(count)
        for warp in warps_of(threads):
            self.heard[warp] |= clock


def warps_of(threads: Array) -> set[int]:
    return set((threads >> 5).tolist())
