"""Hypothesis strategies for tensors, on the running case's device and in its dtype."""

try:
    import hypothesis  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "hypothesis":
        raise
    raise ModuleNotFoundError(
        "everydevice.strategies needs Hypothesis: pip install hypothesis", name="hypothesis"
    ) from None

from everydevice.strategies.dims import broadcastable_to, shapes, sizes
from everydevice.strategies.laid_out import indices, tensors

__all__ = ["broadcastable_to", "indices", "shapes", "sizes", "tensors"]
