"""What PyTorch's functions and tensor methods mean, on traced arrays."""

from gemmsmith.interop.torch.functions import (
    attention,
    elementwise,
    factories,
    formulas,
    helpers,
    indexing,
    joins,
    layers,
    losses,
    norms,
    products,
    reductions,
    scans,
    views,
)
from gemmsmith.interop.torch.functions.table import ATEN, FUNCTIONS, IN_PLACE

__all__ = [
    "ATEN",
    "FUNCTIONS",
    "IN_PLACE",
    "attention",
    "elementwise",
    "factories",
    "formulas",
    "helpers",
    "indexing",
    "joins",
    "layers",
    "losses",
    "norms",
    "products",
    "reductions",
    "scans",
    "views",
]
