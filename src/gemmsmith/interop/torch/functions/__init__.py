"""What PyTorch's functions and tensor methods mean, on traced arrays."""

from gemmsmith.interop.torch.functions import elementwise, layers, products, reductions, views
from gemmsmith.interop.torch.functions.table import FUNCTIONS, IN_PLACE

__all__ = ["FUNCTIONS", "IN_PLACE", "elementwise", "layers", "products", "reductions", "views"]
