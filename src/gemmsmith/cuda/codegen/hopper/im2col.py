"""TMA's im2col mode, which loads a convolution's patches straight from a channels-last image.

A box has a line for each of a run of output pixels, with one tap's channels. TMA itself moves on to
the next row and the next image, and reads the padding as zeros.
"""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith import ir
from gemmsmith.cuda.codegen.hopper.barriers import Barrier
from gemmsmith.cuda.codegen.hopper.config import Unfolded
from gemmsmith.cuda.codegen.hopper.scheduler import Tile, divided
from gemmsmith.cuda.codegen.hopper.tma import Plane, start_load
from gemmsmith.ir import I32, U16, U32, Int, Value

_PAST_THE_IMAGES = 2**31 - 4096


class Patches(NamedTuple):
    """Stands in for a `Plane` whose lines are patches. `image.number` is the first image's."""

    image: Plane
    how: Unfolded
    tile: Tile

    def load(
        self,
        target: Value,
        position: Value,
        line: Value,
        barrier: Barrier,
        blocks: Value | None = None,
        guard: Value | None = None,
    ) -> None:
        tap, channel = divided(position.view(U32), self.how.channels)
        pixel, corner, offsets = line.view(U32), [], []
        for outputs, taps, stride, dilation, before in self.how.axes:
            pixel, output = divided(pixel, outputs)
            tap, own = divided(tap, taps)
            corner.append(output.view(I32) * _narrow(stride) - _narrow(before))
            offsets.append((own.view(I32) * _narrow(dilation)).to(U16))
        if (axis := self.how.group_axis) is not None:
            channel += self.tile.batch[axis].view(U32) * _narrow(self.how.channels.value).view(U32)
        # A last stage may reach past the last tap, and must have zeros there.
        image = ir.select(tap == 0, pixel.view(I32) + self.image.number, _PAST_THE_IMAGES)
        box = self.image.map, channel, *corner, image
        mode = f"{len(corner) + 2}d.shared::cluster.global.im2col"
        start_load(mode, target, box, barrier, blocks, guard, offsets)


def _narrow(number: Int) -> Value:
    return ir.as_value(number).to(I32)
