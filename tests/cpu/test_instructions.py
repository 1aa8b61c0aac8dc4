"""The dot-product instructions of every target: their layouts, their code and their self-check."""

import functools
import re

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.cpu import instructions, self_check, targets
from gemmsmith.jit import cache
from tests.cpu import emulation
from tests.cpu.memory import fenced
from tests.cpu.test_targets import VECTOR_ON_STACK, innermost_loops
from tests.narrow.arrays import BF16, assert_product, exact
from tests.narrow.test_integers import any_values
from tests.support import whole_numbers

pytestmark = pytest.mark.usefixtures("fenced_scratch")


def operands(kind, rows, depth, columns):
    """In the layout in which weights are stored, with K contiguous."""
    if kind == "bfloat16":
        a, b = (fenced(whole_numbers(n, depth, dtype=BF16)) for n in (rows, columns))
    elif kind == "int4":
        a, b = exact("int8", (rows, depth), (1, 32), fenced), exact(kind, (columns, depth), (1, 32))
    else:
        dtypes = map(np.dtype, kind.split(" by "))
        a, b = (
            fenced(any_values((n, depth), t)) for n, t in zip((rows, columns), dtypes, strict=True)
        )
    return a, b.T


@pytest.mark.parametrize("kind", ["int8 by int8", "uint8 by int8", "int4", "bfloat16"])
@pytest.mark.sweep(3)
def test_the_layouts(each_instruction_set, kind):
    dtype = np.int32 if "by" in kind else np.float32
    for rows, depth, layout in ((1, 131, None), (1, 133, gs.pack), (53, 134, None)):
        a, b = operands(kind, rows, depth, 147)
        assert_product(gs.matmul(a, layout(b) if layout else b, out_dtype=dtype), a, b, dtype)


@pytest.mark.parametrize(
    ("target", "kind", "mnemonic"),
    [
        ("avx2", "int8 by int8", "vpmaddwd"),
        ("avx2", "int4", "vpmaddubsw"),
        ("avx2-vnni", "uint8 by int8", r"\{vex\}\s+vpdpbusd"),
        ("avx2-vnni", "int8 by int8", r"\{vex\}\s+vpdpbusd"),
        ("avx2-vnni", "int16 by int16", r"\{vex\}\s+vpdpwssd"),
        ("avx512", "uint8 by uint8", "vpmaddwd"),
        ("avx512-vnni", "int8 by int8", "vpdpbusd"),
        ("avx512-vnni", "int4", "vpdpbusd"),
        ("avx512-vnni", "int16 by int16", "vpdpwssd"),
        ("avx512-bf16", "bfloat16", "vdpbf16ps"),
        ("neon-dot", "int8 by int8", "sdot"),
        ("neon-dot", "uint8 by int8", "udot"),
        ("neon-i8mm", "int8 by int8", "smmla"),
        ("neon-i8mm", "uint8 by uint8", "ummla"),
        ("neon-bf16", "bfloat16", "bfmmla"),
    ],
)
def test_the_real_instruction_is_emitted_with_no_spills(target, kind, mnemonic):
    a, b = operands(kind, 600, 768, 768)
    assembly = gs.fuse(lambda a, b: a @ b).plan(a, gs.pack(b), target=target).source("asm")
    main = max(innermost_loops(assembly), key=lambda loop: len(re.findall(mnemonic, loop)))
    assert len(re.findall(mnemonic, main)) >= 8
    assert not re.findall(VECTOR_ON_STACK, main), main


@pytest.mark.parametrize("name", targets.TARGETS)
def test_each_instruction_agrees_with_its_emulation(name, monkeypatch):
    target = targets.named(name)
    if target.machine.family == "aarch64" and not target.runs_here:
        emulation.install(monkeypatch)
    elif not target.runs_here:
        pytest.skip("this CPU lacks them")
    assert [x.name for x in target.instructions if not self_check.is_sound(x, target)] == []


def test_an_instruction_that_disagrees_steps_aside(monkeypatch):
    target = targets.host()
    if not target.instructions:
        pytest.skip("this CPU has no dot-product instruction")
    product = gs.fuse(lambda a, b: a @ b)
    a, b = operands("uint8 by int8", 53, 70, 40)
    name = re.search(r"atom +(\w+)", str(product.plan(a, b)))[1]

    real = instructions._EMITTERS[name]
    monkeypatch.setitem(instructions._EMITTERS, name, lambda x, y, sums: real(x, y, sums) | 1)
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", "")
    monkeypatch.setattr(self_check, "is_sound", functools.cache(self_check.is_sound.__wrapped__))
    product = gs.fuse(lambda a, b: a @ b)
    with pytest.warns(RuntimeWarning, match=f"{name} instruction disagrees"):
        assert_product(product(a, b), a, b, np.int32)
    assert name not in str(product.plan(a, b))
