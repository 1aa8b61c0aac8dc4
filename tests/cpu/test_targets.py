"""The code for each real instruction set, whether or not this machine can run it."""

import re

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu import targets
from gemmsmith.cpu.threads import entry
from gemmsmith.jit import compiler
from tests import processes

FULL_WIDTH_FMA = {
    "avx2": r"vfmadd\d+p[sd]\s.*%ymm",
    "avx512": r"vfmadd\d+p[sd]\s.*%zmm",
    "neon": r"fmla\s+v\d+\.(4s|2d)",
}
VECTOR_ON_STACK = r"%[xyz]mm.*\(%rsp|\(%rsp.*%[xyz]mm|\b(ld|st)\w+\s+[qdsv{].*\[sp\b"

PROBLEMS = {
    "many rows": (600, 768, "C"),
    "few rows": (24, 768, "C"),
    "one row": (1, 768, "C"),
    "few rows, B transposed": (6, 768, "F"),
    "few columns": (600, 8, "C"),
}


def innermost_loops(assembly):
    """The blocks that branch back to their own label."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly, re.MULTILINE | re.DOTALL)
    return [body[: body.index(label + "\n")] for label, body in blocks if label + "\n" in body]


@pytest.mark.parametrize("target", FULL_WIDTH_FMA)
@pytest.mark.parametrize(
    ("problem", "dtype"), [*((name, "f4") for name in PROBLEMS), ("many rows", "f8")]
)
def test_the_main_loop_has_full_vectors_and_no_spills(target, problem, dtype):
    rows, columns, order = PROBLEMS[problem]
    a, b = np.empty((rows, 768), dtype), np.empty((768, columns), dtype, order)
    layer = gs.fuse(lambda a, b, bias: gs.relu(a @ b + bias))
    assembly = layer.plan(a, b, np.empty(columns, dtype), target=target).source("asm")

    def multiply_adds(loop):
        return len(re.findall(FULL_WIDTH_FMA[target], loop))

    main = max(innermost_loops(assembly), key=multiply_adds)
    assert multiply_adds(main) >= 8
    assert multiply_adds(main) == len(re.findall("fmadd|fmla", main))
    assert not re.findall(VECTOR_ON_STACK, main), main


def test_the_entry_point_and_pool_compile_for_aarch64():
    assembly = compiler.assembly(entry.generate(targets.NEON.machine))
    for expected in (*(f"{name}:" for name in entry.EXPORTS), "yield", "FPCR"):
        assert expected in assembly


@pytest.mark.parametrize(
    ("cap", "allowed"),
    [(" Portable ", ["portable"]), ("avx2", ["avx2", "neon", "portable"]), ("", targets.TARGETS)],
)
def test_the_cap_on_instruction_sets(cap, allowed):
    code = "with gs.Handle() as handle: check(); print(handle.last_operation.name)"
    best = next(name for name in allowed if targets.named(name).runs_here)
    assert processes.run(code, GEMMSMITH_ISA=cap) == f"matmul on {best}"


def test_a_bad_cap_is_named(monkeypatch):
    monkeypatch.setenv("GEMMSMITH_ISA", "sse9")
    with pytest.raises(ValueError, match=r"GEMMSMITH_ISA is 'sse9'.*avx2"):
        targets.host.__wrapped__()


def test_a_cap_never_raises_the_level(monkeypatch):
    monkeypatch.setenv("GEMMSMITH_ISA", "avx512")
    monkeypatch.setattr(compiler, "host_features", lambda: frozenset({"avx2", "avx512f"}))
    assert not targets.host.__wrapped__().requires
