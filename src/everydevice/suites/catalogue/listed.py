"""An entry's examples as samples: the catalogue's own, then some with special values, then spoilt ones."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, repeat

import numpy as np
import torch
from torch import Tensor

from everydevice.backends.dtypes import has_fractions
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
from everydevice.suites.catalogue.entries import Entry, Example, first_dtype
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
# `--full` tries the quick profile's samples in every way. The others share the effort of this many more.
_THOROUGH = 16
_WILD = 2**40  # an index that faults if it is used, where a near one could spoil later cases
_HUGE = 500_000  # elements; a few such samples would take longer than all the others
_NEARBY = 8
_LONG = 4099  # past any vector width, with a tail


@dataclass(frozen=True)
class Listed:
    entry: Entry
    dtype: torch.dtype
    seed: int
    full: bool
    takes_other_values: bool = True
    takes_limits: bool = True

    def samples(self, breadth: Breadth) -> Iterator[Sample | LeftOut]:
        takes_huge = self.full and breadth is Breadth.ALL and self.dtype is torch.float32
        pool = [s for s in self._own if takes_huge or s.elements < _HUGE] or self._own
        quick = _spread(pool, _QUICK[breadth])
        if breadth is Breadth.BASE and not self._is_claimed:  # any one sample may be what does not work
            chosen = pool
        else:
            chosen = _spread(pool, _FULL.get(breadth)) if self.full else quick
        if breadth in (Breadth.CORE, Breadth.TAILS):
            share = _THOROUGH / max(len(chosen), 1)
            yield from (
                self._finished(s) if s in quick else replace(self._finished(s), share=share) for s in chosen
            )
        else:
            yield from map(self._finished, chosen)
        if breadth is Breadth.ALL:
            yield from self._special
        if breadth is Breadth.DOUBTFUL:
            yield from self._spoilt(map(self._finished, chosen))
        elif breadth not in (Breadth.BASE, Breadth.FRESH):
            yield from repeat(LeftOut("that only --full takes"), len(pool) - len(chosen))
            yield from repeat(
                LeftOut("whose values only --full compares, in float32"), len(self._own) - len(pool)
            )

    def named(self, name: str) -> Sample:
        samples = {s.name: s for s in (*self._own, *self._special)}
        origin = samples.get(name.partition(",")[0])
        if origin:
            origin = samples[origin.name] = self._finished(origin)
            samples |= {s.name: s for s in self._spoilt([origin])}
        if name not in samples:
            raise unknown("sample", name, samples, where=self.entry.name)
        return samples[name]

    def smaller(self, sample: Sample) -> Iterator[Sample]:
        return iter(())

    def sibling(self, sample: Sample) -> Sample | None:
        return next((self._redrawn._finished(s) for s in self._redrawn._own if s.name == sample.name), None)

    def resized(self, sample: Sample, elements: int) -> Iterator[tuple[Sample, Sample, int]]:
        return iter(())

    def invalid(self) -> Iterator[tuple[Sample, Example]]:
        assert self.entry.invalid_examples is not None
        for number, example in enumerate(self._seeded(self.entry.invalid_examples())):
            sample = self._finished(self._sample(f"invalid{number}", example))
            storages = [s.values.untyped_storage().data_ptr() for s in sample.slots if _is_dense(s.values)]
            # Each tensor is moved by itself, so those that overlap or are on two devices would no longer be.
            if len(set(storages)) == len(storages) and all(slot.values.is_cpu for slot in sample.slots):
                yield replace(sample, kind="declared"), example

    @cached_property
    def _redrawn(self) -> "Listed":
        return replace(self, seed=self.seed + 1)

    def _finished(self, sample: Sample) -> Sample:
        """A module is built only for the samples that are taken."""
        if sample.origin.make is None:
            return sample
        if Blueprint not in sample.memo:
            sample.memo[Blueprint] = Blueprint(sample.origin.make).finish(sample)
        finished: Sample = sample.memo[Blueprint]
        return finished

    def _seeded(self, examples: Iterable[Example]) -> list[Example]:
        reseed(self.seed)
        np.random.seed(self.seed)
        return list(examples)

    @property
    def _is_claimed(self) -> bool:
        return all(dtype_name(self.dtype) in self.entry.dtypes(device) for device in ("cpu", "cuda"))

    @cached_property
    def _own(self) -> list[Sample]:
        try:
            return self._numbered(self.entry.examples(self.dtype))
        except Exception:
            if any(dtype_name(self.dtype) in self.entry.dtypes(device) for device in ("cpu", "cuda")):
                raise
        # The catalogue builds some samples with the very ops that lack the dtype.
        known = getattr(torch, first_dtype(self.entry.dtypes("cpu") or self.entry.dtypes("cuda")))
        return [_converted(sample, known) for sample in self._numbered(self.entry.examples(known))]

    def _numbered(self, examples: Iterable[Example]) -> list[Sample]:
        return [self._sample(f"sample{number}", each) for number, each in enumerate(self._seeded(examples))]

    def _sample(self, name: str, example: Example) -> Sample:
        def slot(name: str, position: int | str, tensor: Tensor) -> Slot:
            is_data = position == 0 and is_inexact(tensor.dtype)
            is_free = self.takes_other_values and (
                is_data or self.entry.is_elementwise or self.entry.is_reduction
            )
            return Slot(name, position, tensor.detach(), tensor.requires_grad, is_free)

        call, slots = slotted(example.call, ("input",), slot)
        shapes = [slot.values.shape for slot in slots]
        kind = "empty" if any(0 in shape for shape in shapes) else "scalar" if shapes[:1] == [()] else "base"
        seed = seed_from(self.seed, name)
        return Sample(name, kind, self.dtype, seed, call, slots, variant=example.mode, origin=example)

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
            first = sample.slots[0].values
            for kind, value in (("nan", math.nan), ("inf", math.inf), ("minus_inf", -math.inf)):
                variants[kind] = {0: first.flatten().index_fill(0, torch.tensor(1), value).view(first.shape)}
        elif (
            self.takes_limits
            and self.entry.is_elementwise
            and len(sample.slots) == 2
            and _is_signed_integer(self.dtype)
        ):
            draws = [Draw((16,), self.dtype, None, None, turn, torch.Generator()) for turn in range(2)]
            variants["limits"] = {turn: drawn("limits", draw) for turn, draw in enumerate(draws)}
        special = [replace(sample.with_values(v), name=kind, kind=kind) for kind, v in variants.items()]
        return [*special, _with_ties(sample)] if self.entry.is_elementwise else special

    def _can_vary(self, slot: Slot) -> bool:
        return _is_dense(slot.values) and slot.values.numel() >= 8 and slot.values.dtype is self.dtype

    def _spoilt(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Each with one tensor too short for the others, or empty, or with a wild index."""
        for sample in map(_checked, samples):
            for index, slot in islice(enumerate(sample.slots), 6):
                values = slot.values
                if not _is_dense(values) or slot.is_state or is_expanded(values):
                    continue
                for dim, size in enumerate(values.shape):
                    yield sample.spoilt(index, values.narrow(dim, 0, size - 1).clone(), "short", dim)
                    if size > 1 and dim == 0:
                        yield sample.spoilt(index, values[:0].clone(), "emptied", dim)
                if values.dtype is torch.int64 and self.dtype is not torch.int64 and not slot.free:
                    for kind, wild in (("out_of_range", _WILD), ("far_below", -_WILD)):
                        spoilt = values.clone(memory_format=torch.contiguous_format)
                        spoilt.view(-1)[-1] = wild
                        yield replace(sample.spoilt(index, spoilt, kind), kind="out_of_range")


def _converted(sample: Sample, built_in: torch.dtype) -> Sample:
    def converted(slot: Slot) -> Slot:
        if slot.values.dtype is not built_in:
            return slot
        return replace(slot, values=slot.values.to(sample.dtype), grad=slot.grad and is_inexact(sample.dtype))

    return replace(sample, slots=tuple(map(converted, sample.slots)))


def _is_signed_integer(dtype: torch.dtype) -> bool:
    return dtype.is_signed and not has_fractions(dtype)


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
