"""The text of a program, which users keep inside exported models."""

import json
from contextlib import suppress

import numpy as np
import pytest
import torch

import gemmsmith as gs
from gemmsmith.interop.torch.recording import text
from tests.interop import damage, tools
from tests.interop.damage import FUSED

STORED = (
    'gemmsmith 1 22ba6113 {"name":"layer","nodes":['
    '["input",[],"float32",[{"size":0},3],"tensor"],["input",[],"float32",[3,2],"tensor"],'
    '["matmul",[0,1],"float32",[{"size":0},2],{"product":{"split_k":null,"is_serial":false,'
    '"algorithm":null,"cut":null,"is_depthwise":false}}],'
    '["constant",[],"float32",[],{"bytes":"AAAAQA=="}],'
    '["multiply",[2,3],"float32",[{"size":0},2],null]],"results":[[4,[1,0]]]}'
)
OPERANDS = [torch.ones(4, 3), torch.ones(3, 2)]


def changed(written, old, new):
    assert old in written
    return text.sealed(written.split(" ", 3)[3].replace(old, new, 1))


def test_a_stored_program_runs():
    (found,) = FUSED(STORED, OPERANDS, [4])
    assert found.stride() == (1, 4) and (found == 6).all()


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("", "no format version"),
        (STORED[:-1], "checksum"),
        (STORED.replace("AAAAQA", "AAAAQQ"), "checksum"),
        (STORED.replace("gemmsmith 1", "gemmsmith 2"), "a newer gemmsmith"),
        (text.sealed("[" * 100_000), "damaged"),
        (changed(STORED, '"multiply"', '"system"'), "node 4 is not a valid 'system'"),
        (changed(STORED, "[2,3]", "[2,4]"), "damaged"),
        (changed(STORED, "[2,3]", "[2,-1]"), "damaged"),
        (changed(STORED, "[3,2]", "[3,1]"), "node 2 is not a valid 'matmul'"),
        (changed(STORED, '"split_k":null', '"split_k":4'), "node 2 is not a valid 'matmul'"),
        (changed(STORED, "AAAAQA==", "AAA="), "node 3 is not a valid 'constant'"),
        (changed(STORED, '"tensor"', '"int4"'), "cannot be packed as int4"),
        (changed(STORED, '"tensor"', '"float32"'), "not the panels"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_damaged_program_is_refused(written, message):
    with pytest.raises(ValueError, match=message):
        FUSED(written, OPERANDS, [4])


def test_no_shape_can_change_unnoticed():
    """Only a view or a new constant is free to choose one, and then its reader must agree."""
    for written, _ in damage.examples("conv", "loss", "experts", "quantized"):
        body = json.loads(written.split(" ", 3)[3])
        for op, _, _, shape, _ in body["nodes"]:
            for axis in range(0 if op in ("input", "axes") else len(shape)):
                shape[axis] += 1000
                with pytest.raises(ValueError, match="damaged"):
                    text.read(text.sealed(json.dumps(body)), ())
                shape[axis] -= 1000


def test_random_damage_raises_only_value_errors():
    for written, _ in damage.examples("conv", "loss", "experts", "quantized"):
        for seed in range(60):
            with suppress(ValueError):
                text.read(damage.damaged(written, seed), ())


def test_a_scatter_stays_in_its_result_whatever_its_indices():
    nodes = [
        ["input", [], "float32", [1, 40], "tensor"],
        ["input", [], "int64", [1, 40], "tensor"],
        ["reduce", [0, 1], "float64", [1, 3], {"reduce": SCATTER}],
    ]
    written = text.sealed(json.dumps({"name": "f", "nodes": nodes, "results": [[2, [0, 1]]]}))
    (found,) = FUSED(written, [torch.ones(1, 40), torch.full((1, 40), 2**40)], [])
    assert found.tolist() == [[0, 0, 40]]


SCATTER = {"kind": "scatter", "axis": 1, "size": 3, "field": 0}


def test_panels_of_another_width_are_packed_again_after_a_write():
    values = np.arange(15, dtype="f4").reshape(3, 5)
    with damage.Uses() as uses:
        gs.matmul(x := torch.ones(2, 3), gs.pack(values))
    ((written, _),) = uses.found
    narrow = torch.from_numpy(values.T.copy()).view(1, 5, 3, 1, 1)
    for scale in (1, 1, 2):
        wanted = x @ narrow.mul_(scale).view(5, 3).T
        tools.close(FUSED(written, [x, narrow], []), [wanted])
