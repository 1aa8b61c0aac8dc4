"""Everything that the library knows about one element-wise operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from gemmsmith.ir import Value

Lowering: TypeAlias = Callable[..., Value]
"""Generates code for values of one type, with any number of lanes."""

Formula: TypeAlias = Callable[..., Any]
"""Written in NumPy, and run on traced arrays."""

Cost: TypeAlias = Literal["simple", "division", "remainder", "transcendental"]


@dataclass(eq=False, repr=False)
class Operation:
    """The tracer, the reference, both back ends, autograd and the tests all work from this."""

    reference: Callable[..., Any]
    """A NumPy ufunc, which also gives the name, the arity and the dtypes. Or else a function of
    arrays, which is given floats as float64, and by the accuracy tests as long doubles."""

    lower: Lowering
    """For float32 and float64. A transcendental function must be within 4 ULP."""

    derivatives: Sequence[Formula] = ()
    """One for each argument, as a function of the result and then of all the arguments. A boolean
    is a mask for the gradient. There are none if the result is constant between its jumps."""

    _: KW_ONLY
    name: str = ""
    known_as: str = ""
    """What users call it, for errors and the manual: by default `np.name` or `gs.name`."""

    arity: int = 1
    aliases: tuple[str, ...] = ()
    """The names of other ufuncs, NumPy's or SciPy's, that mean the same."""

    torch: str = ""
    """PyTorch's spellings, with spaces between. `abs` is `torch.abs`, `Tensor.abs` and their forms
    in place. Others start with `F.`, `special.` or `Tensor.`, or with `aten.` for the operators
    that the `torch.compile` back end fuses."""

    dtypes: Literal["numpy", "comparison", "predicate", "logical", "float", "same"] = "float"
    """How the result's dtype is found. "numpy", the default for a ufunc, is that ufunc's rule.
    The next three give booleans. "float" converts integers to floats, and "same" does not."""

    cost: Cost = "simple"
    """Each back end's cost model has a number for each class."""

    lower_integers: Lowering | None = None
    """For integers and booleans, if they need other code than floats."""

    on_complex: Formula | None = None
    """From the arguments' real and imaginary parts to the result's. None refuses complex values."""

    approximate: Lowering | None = None
    """Quicker float32 code from a GPU's approximate instructions, for a 16-bit result."""

    is_gated: bool = False
    """For `x * gate(x)` that takes its limit of 0 at minus infinity, where PyTorch gives NaN."""

    approximate_gate: Lowering | None = None
    """The gate alone, so that PyTorch's form need not take the limit and then undo it."""

    calls_c_library: bool = False
    """The code for floats calls the C library for huge arguments. A GPU has no such library."""

    tolerates_rounding: bool = False
    """A small relative error in an argument makes only a small one in the result and in its
    derivative, so the backward pass may start from an argument saved as bfloat16."""

    def __post_init__(self) -> None:
        self.ufunc = self.reference if isinstance(self.reference, np.ufunc) else None
        if self.ufunc:
            self.name, self.arity = self.ufunc.__name__, self.ufunc.nin
            self.dtypes = "numpy" if self.dtypes == "float" else self.dtypes
        self.known_as = self.known_as or f"{'np' if self.ufunc else 'gs'}.{self.name}"

    def __repr__(self) -> str:
        return self.known_as


def unchanged(x: Value) -> Value:
    return x
