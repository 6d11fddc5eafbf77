"""Questions about a dtype that torch has no one word for."""

import torch


def has_fractions(dtype: torch.dtype) -> bool:
    """Floating or complex."""
    return dtype.is_floating_point or dtype.is_complex
