"""The sweep of one `inputs` function: a base, then other values, then one named size at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch

from everydevice.samples.budget import DEFAULT_SECONDS, Growth
from everydevice.samples.factory import Factory, Inputs
from everydevice.samples.layouts import changed_elements
from everydevice.samples.recipes import Builder, InputsRaised, Recipe
from everydevice.samples.sample import Breadth, LeftOut, Sample, Scout
from everydevice.samples.sizes import LONG, SWEEP, TAILS, Declared, Improvised, Sizes
from everydevice.samples.values import DISTRIBUTIONS, EXTREME, NAN_TURNS, ORDINARY

_KEPT_ELEMENTS = (
    20_000  # smaller samples are kept, with their reference results, for the suite's other checks
)
# Long sizes are also tried with these values: tails that a padding of 0 would spoil, what one block must
# hand on to the next, and sums of one sign.
_LONG_VALUES = {
    257: ("negative",),
    1025: ("shifted",),
    2049: ("outlier", "nan", "lowest", "minus_inf"),
    5000: ("positive", "negative"),
    66001: ("positive",),
}
_TEMPTING_VALUES = ("negative", "large", "nan", "zeros", "inf")  # which a kernel may clean up in place
_SEVERAL_BLOCKS = 1030
# Samples with more elements than these are slow, so their sizes are taken in larger steps, with plain values.
_DEAR_ELEMENTS, _DEAR_STEP, _PLAIN_ELEMENTS = 1_000_000, 3, 2_000_000


@dataclass(frozen=True)
class Declaration:
    """What a suite says of its inputs."""

    inputs: Mapping[str, Inputs]  # by variant
    argument_names: Sequence[str] = ()
    sizes: Declared = field(default_factory=dict)
    extremes: bool = False
    seconds: float = DEFAULT_SECONDS
    finish: Callable[[Sample], Sample] = lambda sample: sample
    check: Callable[[Sequence[Sample]], None] = lambda samples: None  # given one of each variant


class Variant:
    SPOILT = (",short", ",out_of_range")

    def __init__(
        self, declaration: Declaration, label: str, dtype: torch.dtype, seed: int, scout: Scout
    ) -> None:
        self._declaration, self._label, self._scout = declaration, label, scout
        self._builder = Builder(declaration.inputs[label], declaration.argument_names, dtype, seed)
        self._kept: dict[str, Sample] = {}
        self._largest: dict[str, int] = {}
        self._elements: dict[str, int] = {}  # of each sample built so far
        self.sizes, self.example, self._first = self._discover()
        self.multiple = 1

    def _discover(self) -> tuple[Sizes, Sample, Factory]:
        """Call `inputs` once to learn its sizes' names."""
        for wanted in (16, 64):
            seen = Improvised(self._declaration.sizes, wanted)
            try:
                sample, factory = self._builder.build(Recipe(self._label), "base", seen.__getitem__)
                break
            except InputsRaised:
                if wanted == 64 or not seen:
                    raise
        shapes = [made.dims for made in factory.made.values() if made.number is not None] or [()]
        last = [dim for dim in shapes[0] if isinstance(dim, str)] or list(seen)
        sizes = Sizes(
            tuple(seen), last[-1] if last else None, self._declaration.sizes, frozenset(factory.never_empty)
        )
        if factory.has_given:  # what a given tensor is built from must not be swept either
            draws = [made.number for made in factory.made.values() if made.number is not None]
            swept = {n for n in draws if not self._feeds_given(n, seen.__getitem__, factory)}
            self._builder = replace(self._builder, swept=swept)
        return sizes, sample, factory

    def _feeds_given(self, number: int, size_of: Callable[[str], int], first: Factory) -> bool:
        try:
            _, second = replace(self._builder, redrawn=number).build(Recipe(self._label), "base", size_of)
        except InputsRaised:
            return True
        before, after = ([m.tensor for m in f.made.values() if m.is_given] for f in (first, second))
        return any(
            a.shape != b.shape or a.layout is not torch.strided or len(changed_elements(a, b))
            for a, b in zip(before, after, strict=False)
        )

    @cached_property
    def base(self) -> Recipe:
        """The first plain recipe within the op's domain: some need even sizes, and some positive values."""
        shapes = [(m, self.sizes.base(m)) for m in (1, 2, 8)] + [(16, self.sizes.all_at(n)) for n in (16, 64)]
        best, best_grade = None, -1
        for multiple, sizes in shapes:
            for values in ("normal", "positive", "unit"):
                recipe = Recipe(self._label, sizes, values)
                try:
                    grade = self._scout.grade(self._built(recipe, "base"))
                except InputsRaised:
                    continue
                if grade > best_grade:
                    best, best_grade, self.multiple = recipe, grade, multiple
                if grade == 2:
                    break
            if best_grade > 0:
                break
        if best is None:
            self._built(Recipe(self._label, shapes[0][1]), "base")  # raises
        assert best is not None
        self._kept = {best.name: self._kept[best.name]} if best.name in self._kept else {}
        self._builder = replace(self._builder, usual=best.values)
        return best

    def build(self, recipe: Recipe) -> Sample:
        return self._built(recipe, recipe.kind_beside(self.base))

    def _built(self, recipe: Recipe, kind: str) -> Sample:
        if sample := self._kept.get(recipe.name):
            return sample
        sample = self._declaration.finish(self._builder.build(recipe, kind)[0])
        self._elements[recipe.name] = sample.elements
        if sample.elements < _KEPT_ELEMENTS:
            self._kept[recipe.name] = sample
        return sample

    def samples(self, breadth: Breadth) -> Iterator[Sample | LeftOut]:
        seen: set[str] = set()
        for recipe in self._recipes(breadth):
            if isinstance(recipe, LeftOut):
                yield recipe
            elif recipe.name not in seen:
                seen.add(recipe.name)
                yield self._tried(recipe)
        if breadth is Breadth.DOUBTFUL:
            yield from self._spoilt()

    def _tried(self, recipe: Recipe) -> Sample | LeftOut:
        try:
            return self.build(recipe)
        except InputsRaised as error:
            ordinary = recipe.values == self.base.values and min(recipe.sizes.values(), default=0) > 3
            if ordinary and all(size % self.multiple == 0 for size in recipe.sizes.values()):
                raise InputsRaised(
                    f"{error}. If that size is invalid, limit it with `sizes`."
                ) from error.__cause__
            return LeftOut("`inputs` raises")

    def _recipes(self, breadth: Breadth) -> Iterator[Recipe | LeftOut]:
        base, sizes = self.base, self.sizes
        if breadth is Breadth.FRESH:
            for step in (4, -1, 0):  # the first that is within the op's domain
                recipe = base.resized(
                    {
                        n: sizes.nearest(n, max(size + step * self.multiple, 1))
                        for n, size in base.sizes.items()
                    }
                )
                yield recipe
                with suppress(InputsRaised):
                    if self._scout.grade(self.build(recipe)):
                        break
            yield from self._grown((1500,))
            return
        yield base
        if breadth is Breadth.DOUBTFUL:
            yield from (base.resized({name: sizes.nearest(name, n)}) for name in sizes.names for n in (0, 1))
        elif breadth is not Breadth.BASE:
            # Equal and aligned sizes take fast paths, and hide a transposed argument from shape checks.
            yield base.resized(sizes.all_at(16 if len(sizes.names) <= 3 else 8))
        if breadth is Breadth.ALL:
            yield from (replace(base, values=values) for values in self._distributions())
            if 1 < len(sizes.names) <= 3:
                wanted = {
                    name: (67 + 4 * index) * min(self.multiple, 2) for index, name in enumerate(sizes.names)
                }
                yield from self._if_affordable(
                    base.resized({n: sizes.nearest(n, s) for n, s in wanted.items()})
                )
        if breadth is Breadth.VARIED:
            yield from (replace(base, values=v) for v in self._distributions() if v in _TEMPTING_VALUES)
        if breadth in (Breadth.CORE, Breadth.VARIED):
            yield from self._grown((1, 130), innermost=(_SEVERAL_BLOCKS,))
        elif breadth in (Breadth.ALL, Breadth.TAILS):
            yield from self._grown(SWEEP if breadth is Breadth.ALL else TAILS)

    def _distributions(self) -> Iterator[str]:
        dtype = self._builder.dtype
        swept = self._first.turns if self._builder.swept is None else len(self._builder.swept)  # type: ignore[arg-type]
        for name in (ORDINARY | EXTREME if self._declaration.extremes else ORDINARY) if swept else ():
            needs = NAN_TURNS.get(name, name == "opposite") + 1
            if DISTRIBUTIONS[name].suits(dtype) and swept >= needs:
                yield name

    def _if_affordable(self, recipe: Recipe) -> Iterator[Recipe | LeftOut]:
        """Several blocks along every size at once."""
        growth = 1.0
        for name, size in recipe.sizes.items():
            growth *= size / max(self.base.sizes[name], 1)
        # Most of a tiny call's time is overhead, which does not grow.
        seconds = self._scout.seconds_spent
        if seconds * growth > 10 * self._declaration.seconds:
            seconds = self._scout.seconds(self.build(self.base))
        if (
            self._largest_tensor(self.base) * growth > 2e6
            or seconds * growth > 10 * self._declaration.seconds
        ):
            yield LeftOut("over the budget")
        else:
            yield recipe

    def _grown(self, wanted: Sequence[int], innermost: Sequence[int] = ()) -> Iterator[Recipe | LeftOut]:
        base = self.base
        for name in self.sizes.names:
            growth = Growth(
                self._declaration.seconds, partial(self._measure, name), partial(self._time, name)
            )
            if min(wanted) > LONG:  # no smaller size will show what this one costs
                growth.ran(base.sizes[name], self._scout.seconds_spent)
            refusal, next_size = None, 0
            also = dict(_LONG_VALUES) if wanted is SWEEP and self.base.values == "normal" else {}
            own = (*wanted, *innermost) if innermost and name == self.sizes.innermost else wanted
            sizes = self.sizes.swept(name, own, self.multiple)
            for size in sizes:
                if size < min(next_size, sizes[-1]) and not self.sizes.is_listed(name):
                    continue
                if size > base.sizes[name] and not self.sizes.is_listed(name):
                    refusal = refusal or growth.refusal(size)
                if refusal:
                    yield LeftOut(f"{name} {refusal}")
                    continue
                recipe = self._at(name, size)
                yield recipe
                growth.ran(size, self._scout.seconds_spent)
                elements = self._elements.get(recipe.name, 0)
                next_size = _DEAR_STEP * size if elements > _DEAR_ELEMENTS else 0
                reached = [start for start in also if size >= start or LONG < size == sizes[-1]]
                for values in dict.fromkeys(v for start in reached for v in also.pop(start)):
                    is_telling = values != "nan" or name == self.sizes.innermost
                    if is_telling and elements <= _PLAIN_ELEMENTS and values in self._distributions():
                        yield replace(recipe, values=values)

    def _at(self, name: str, size: int) -> Recipe:
        return self._beside_small(name, size) if size > LONG else self.base.resized({name: size})

    def _time(self, name: str, size: int) -> float:
        try:
            return self._scout.seconds(self.build(self._at(name, size)))
        except InputsRaised:
            return 0

    def _beside_small(self, name: str, size: int) -> Recipe:
        return self.base.resized({**self._small, name: size})

    @cached_property
    def _small(self) -> dict[str, int]:
        """For each size, the least ordinary value that the op accepts."""
        small = dict(self.base.sizes)
        for name in self.sizes.names:
            for wanted in (3, 4, 8):
                tried = {**small, name: self.sizes.nearest(name, wanted)}
                with suppress(InputsRaised):
                    if tried[name] < small[name] and self._scout.grade(self.build(self.base.resized(tried))):
                        small = tried
        return small

    def _measure(self, name: str, wanted: int) -> tuple[int, int]:
        size = self.sizes.nearest(name, wanted)
        return size, self._largest_tensor(self._beside_small(name, size))

    def _largest_tensor(self, recipe: Recipe) -> int:
        if recipe.name not in self._largest:
            self._largest[recipe.name] = 1
            with suppress(InputsRaised):
                self._largest[recipe.name] = self._scout.largest_tensor(self.build(recipe))
        return self._largest[recipe.name]

    def indices_into(self, name: str, recipe: Recipe) -> dict[int, int]:
        """The places among a sample's tensors of those from `t.index(..., of=name)`, with that size."""
        sample, factory = self._builder.build(recipe, "size")
        made = {m.tensor.data_ptr() for m in factory.made.values() if m.indexes == name}
        return {
            i: recipe.sizes[name] for i, slot in enumerate(sample.slots) if slot.values.data_ptr() in made
        }

    def _spoilt(self) -> Iterator[Sample]:
        """The base with one tensor too short for the others, or one index past its end."""
        sample, factory = self._builder.build(self.base, "base")
        sample = self._declaration.finish(sample)
        made = {m.tensor.data_ptr(): m for m in factory.made.values()}
        for index, slot in enumerate(sample.slots):
            known = made.get(slot.values.data_ptr())
            for dim, size in enumerate(slot.values.shape):
                if size > 2 and not slot.is_state:
                    short = sample.with_values({index: slot.values.narrow(dim, 0, size - 1).contiguous()})
                    yield replace(short, name=f"{sample.name},tensor{index}_dim{dim},short", kind="short")
            if known and known.indexes is not None and slot.values.numel():
                past = slot.values.clone()
                past.view(-1)[0] = (
                    known.indexes if isinstance(known.indexes, int) else self.base.sizes[known.indexes]
                )
                name = f"{sample.name},tensor{index},out_of_range"
                yield replace(sample.with_values({index: past}), name=name, kind="out_of_range")
