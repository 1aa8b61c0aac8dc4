"""The table of element-wise operations. Each `Operation` in one of these modules is in it."""

from gemmsmith.graph.operations import activations, arithmetic, elementary, logic
from gemmsmith.graph.operations.declaration import Operation

__all__ = ["ALIASES", "COMPARISONS", "OPERATIONS", "UFUNCS", "Operation"]

OPERATIONS = {
    value.name: value
    for module in (arithmetic, logic, elementary, activations)
    for value in vars(module).values()
    if isinstance(value, Operation)
}
"""By the `op` of their nodes. Only `np.where` and the conversions between types are not here."""

UFUNCS = {each.ufunc: each for each in OPERATIONS.values() if each.ufunc}
ALIASES = {alias: each for each in OPERATIONS.values() for alias in each.aliases}
COMPARISONS = tuple(name for name, each in OPERATIONS.items() if each.dtypes == "comparison")
