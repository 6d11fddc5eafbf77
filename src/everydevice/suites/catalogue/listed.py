"""An entry's examples as samples: the catalogue's own, then some with special values, then spoilt ones."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from everydevice.errors import unknown
from everydevice.samples.layouts import is_expanded
from everydevice.samples.recipes import reseed
from everydevice.samples.sample import (
    Breadth,
    LeftOut,
    Sample,
    Slot,
    dtype_name,
    is_inexact,
    seed_from,
    slotted,
)
from everydevice.samples.spec import Call
from everydevice.samples.values import Draw, drawn
from everydevice.suites.catalogue.entries import Entry, Example
from everydevice.suites.instances import Blueprint

# How many of the catalogue's samples each breadth takes, in the quick profile and in the full one.
_QUICK = {
    Breadth.ALL: 12,
    Breadth.CORE: 4,
    Breadth.TAILS: 3,
    Breadth.FRESH: 1,
    Breadth.DOUBTFUL: 2,
    Breadth.BASE: 4,
}
_FULL = {Breadth.FRESH: 3, Breadth.DOUBTFUL: 6, Breadth.BASE: 8}
_NEARBY = 8
_LONG = 4099  # past any vector width, with a tail


@dataclass(frozen=True)
class Listed:
    entry: Entry
    dtype: torch.dtype
    seed: int
    full: bool
    takes_other_values: bool = True

    def samples(self, breadth: Breadth) -> Iterator[Sample | LeftOut]:
        most = (_FULL if self.full else _QUICK).get(breadth)
        if breadth is Breadth.BASE and not self._is_claimed:  # any one sample may be what does not work
            most = None
        chosen = _spread(self._own, most)
        yield from chosen
        if breadth is Breadth.ALL:
            yield from self._special
        if breadth is Breadth.DOUBTFUL:
            yield from self._spoilt(chosen)
        elif breadth not in (Breadth.BASE, Breadth.FRESH):
            yield from [LeftOut("that only --full takes")] * (len(self._own) - len(chosen))

    def named(self, name: str) -> Sample:
        samples = {s.name: s for s in (*self._own, *self._special)}
        origin = samples.get(name.partition(",")[0])
        samples |= {s.name: s for s in self._spoilt([origin] if origin else [])}
        if name not in samples:
            raise unknown("sample", name, samples, where=self.entry.name)
        return samples[name]

    def smaller(self, sample: Sample) -> Iterator[Sample]:
        return iter(())

    def sibling(self, sample: Sample) -> Sample | None:
        return next((s for s in replace(self, seed=self.seed + 1)._own if s.name == sample.name), None)

    def resized(self, sample: Sample, elements: int) -> Iterator[tuple[Sample, Sample, int]]:
        return iter(())

    def invalid(self) -> Iterator[tuple[Sample, Example]]:
        assert self.entry.invalid_examples is not None
        for number, example in enumerate(self._seeded(self.entry.invalid_examples())):
            sample = self._sample(f"invalid{number}", example)
            storages = [s.values.untyped_storage().data_ptr() for s in sample.slots if _is_dense(s.values)]
            # Each tensor is moved by itself, so those that overlap or are on two devices would no longer be.
            if len(set(storages)) == len(storages) and all(slot.values.is_cpu for slot in sample.slots):
                yield replace(sample, kind="declared"), example

    def _seeded(self, examples: Iterable[Example]) -> list[Example]:
        reseed(self.seed)
        np.random.seed(self.seed)
        return list(examples)

    @property
    def _is_claimed(self) -> bool:
        return all(dtype_name(self.dtype) in self.entry.dtypes(device) for device in ("cpu", "cuda"))

    @cached_property
    def _own(self) -> list[Sample]:
        # The catalogue may be unable to build samples in a dtype that no device supports.
        is_supported = any(dtype_name(self.dtype) in self.entry.dtypes(device) for device in ("cpu", "cuda"))
        with suppress(*() if is_supported else (Exception,)):
            examples = self._seeded(self.entry.examples(self.dtype))
            return [self._sample(f"sample{number}", example) for number, example in enumerate(examples)]
        return []

    def _sample(self, name: str, example: Example) -> Sample:
        def slot(name: str, position: int | str, tensor: Tensor) -> Slot:
            is_free = (
                self.entry.is_elementwise
                or self.entry.is_reduction
                or (position == 0 and is_inexact(tensor.dtype))
            )
            return Slot(
                name,
                position,
                tensor.detach(),
                tensor.requires_grad,
                is_free and self.takes_other_values,
            )

        call, slots = slotted(example.call, ("input",), slot)
        shapes = [slot.values.shape for slot in slots]
        kind = "empty" if any(0 in shape for shape in shapes) else "scalar" if shapes[:1] == [()] else "base"
        sample = Sample(
            name, kind, self.dtype, seed_from(self.seed, name), call, slots, "", example.mode, origin=example
        )
        return Blueprint(example.make).finish(sample) if example.make else sample

    @cached_property
    def _special(self) -> list[Sample]:
        """The catalogue's values are all ordinary, and its tensors short."""
        if not (self.entry.is_elementwise or self.entry.is_reduction):
            return []
        fitting = (
            s
            for s in self._own
            if s.slots and all(map(self._can_vary, s.slots)) and len({x.values.shape for x in s.slots}) == 1
        )
        sample = next(fitting, None)
        if sample is None:
            return []
        variants = {}
        if self.entry.is_elementwise:
            variants["long"] = {
                i: s.values.flatten().repeat(_LONG)[:_LONG] for i, s in enumerate(sample.slots)
            }
        if self.dtype.is_floating_point:
            for kind, value in (("nan", math.nan), ("inf", math.inf), ("minus_inf", -math.inf)):
                variants[kind] = {
                    0: sample.slots[0]
                    .values.flatten()
                    .index_fill(0, torch.tensor(1), value)
                    .view(sample.slots[0].values.shape)
                }
        elif (
            self.entry.is_elementwise
            and len(sample.slots) == 2
            and self.dtype.is_signed
            and not self.dtype.is_complex
        ):
            draws = [Draw((16,), self.dtype, None, None, turn, torch.Generator()) for turn in range(2)]
            variants["limits"] = {turn: drawn("limits", draw) for turn, draw in enumerate(draws)}
        special = [replace(sample.with_values(v), name=kind, kind=kind) for kind, v in variants.items()]
        return special + [_with_ties(sample)] * self.entry.is_elementwise

    def _can_vary(self, slot: Slot) -> bool:
        return _is_dense(slot.values) and slot.values.numel() >= 8 and slot.values.dtype is self.dtype

    def _spoilt(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Each with one tensor too short for the others, or empty."""
        for sample in map(_checked, samples):
            for index, slot in islice(enumerate(sample.slots), 6):
                if not _is_dense(slot.values) or slot.is_state or is_expanded(slot.values):
                    continue
                for dim, size in enumerate(slot.values.shape):
                    for kind, length in (("short", size - 1), ("emptied", 0))[: 1 + (size > 1 and not dim)]:
                        spoilt = sample.with_values({index: slot.values.narrow(dim, 0, length).clone()})
                        yield replace(spoilt, name=f"{sample.name},tensor{index}_dim{dim},{kind}", kind=kind)


def _with_ties(sample: Sample) -> Sample:
    """Random operands are never 0 and never equal, so a predicate is false all through."""
    first, last = (sample.slots[index].values.flatten() for index in (0, -1))
    values = first.clone()
    values[0::3], values[1::3] = 0, last[1::3]
    slots = sample.with_values({0: values.view(sample.slots[0].values.shape)}).slots
    on_kinks = tuple(replace(slot, grad=False) for slot in slots)
    return replace(sample, name="ties", kind="ties", slots=on_kinks, memo={})


def _checked(sample: Sample) -> Sample:
    """With `unsafe=True`, an op takes the caller's word that its arguments fit."""
    kwargs = {key: False if key == "unsafe" else value for key, value in sample.call.kwargs.items()}
    return replace(sample, call=Call(sample.call.args, kwargs))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0


def _spread(samples: list[Sample], most: int | None) -> list[Sample]:
    """Evenly through the list. A few are better spent on tensors with several elements."""
    if most is None or len(samples) <= most:
        return samples
    ordinary = [sample for sample in samples if sample.kind == "base"]
    pool = ordinary if len(ordinary) >= most and most <= _QUICK[Breadth.CORE] else samples
    chosen: list[Sample] = []
    seen: set[object] = set()
    for index in range(most):
        # Lists cycle through their options, so even steps alone could meet the same one every time.
        start, middle, end = ((2 * index + half) * len(pool) // (2 * most) for half in range(3))
        nearby = sorted(range(start, end), key=lambda place: abs(place - middle))[:_NEARBY]
        chosen.append(max((pool[place] for place in nearby), key=lambda s: len(_options(s) - seen)))
        seen |= _options(chosen[-1])
    return chosen


def _options(sample: Sample) -> set[object]:
    return {item for item in sample.call.items() if isinstance(item[1], str | bool)}
