"""A device that this machine has."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    name: str  # as users write it: "rocm", where torch says "cuda"
    torch_device: torch.device  # equal to the `.device` of tensors made on it
    hardware: str = ""

    @property
    def holds_values(self) -> bool:
        return self.name != "meta"

    @property
    def has_strides(self) -> bool:
        """Tracing backends keep no storage of their own, and report every tensor as contiguous."""
        return self.torch_device.type not in ("lazy", "xla")

    @property
    def has_streams(self) -> bool:
        module = getattr(torch, self.torch_device.type, None)
        return self.name != "cpu" and hasattr(module, "Stream")

    def synchronize(self) -> None:
        """Wait for queued work, so that its errors surface now."""
        module = getattr(torch, self.torch_device.type, None)
        if self.name != "cpu" and module is not None and hasattr(module, "synchronize"):
            module.synchronize()
