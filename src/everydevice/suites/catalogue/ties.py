"""Ops such as `topk` may give the index of any of several equal elements."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from everydevice.checks.calls import as_array
from everydevice.samples.sample import Sample


@dataclass(frozen=True)
class Indices:
    """An output that points into the first argument."""

    label: str
    dim_at: int  # the position of `dim` among the arguments

    def untied(self, sample: Sample, label: str, value: Any, due: Any) -> Any:
        """`value`, with the reference's index wherever its own picks an equal element."""
        arguments = dict(sample.call.items())
        if label != self.label or arguments.get("stable") or not value.numel():
            return value
        dim = arguments.get(self.dim_at, arguments.get("dim", -1))
        elements = as_array(sample.slots[0].values)
        own, theirs = (
            indices if indices.ndim == elements.ndim else np.expand_dims(indices, dim)
            for indices in (as_array(value), as_array(due))
        )
        is_repeated = (np.diff(np.sort(own, dim), axis=dim) == 0).any()
        if is_repeated or own.min() < 0 or own.max() >= elements.shape[dim]:
            return value
        is_tie = np.take_along_axis(elements, own, dim) == np.take_along_axis(elements, theirs, dim)
        return torch.from_numpy(np.where(is_tie, theirs, own)).reshape(value.shape)
