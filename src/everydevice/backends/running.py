"""The device and dtype of the case that is running, for code that is not handed them."""

from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Running:
    device: torch.device | None = None
    dtype: torch.dtype | None = None


RUNNING = ContextVar("everydevice case", default=Running())  # noqa: B039 - it is frozen
