"""One sample under one check: the calls and comparisons that checks are written in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from everydevice.checks.bench import Bench, NotApplicable, SubjectRaised
from everydevice.checks.calls import (
    GRAD,
    Values,
    as_array,
    as_tensor,
    backward,
    differentiable_labels,
    on_host,
    tracked,
)
from everydevice.checks.findings import Finding, raised
from everydevice.checks.judging import (
    Difference,
    aligned,
    dtype_difference,
    due_dtype,
    judge_value,
    shape_differences,
    standard_for,
    value_difference,
    wrong_metadata,
)
from everydevice.checks.oracle import NoGradient, Oracle, OutOfDomain, Question
from everydevice.checks.subject import Invoke
from everydevice.compare.mismatch import UNBOUNDED
from everydevice.compare.rule import judge
from everydevice.model.cases import Failure, Kind
from everydevice.samples.layouts import changed_elements
from everydevice.samples.sample import Sample, seed_from

_LARGE = 5000
_NO_BACKWARD = re.compile(
    r"no autograd formula|must implement either the backward|autograd kernel was not registered"
    r"|don't support automatic differentiation|Can't call numpy\(\) on Tensor that requires grad"
    r"|derivative for .* is not implemented|Can't export tensors that require gradient"
)


@dataclass
class Log:
    """What a trial found. Trials of samples derived from its own add to it."""

    skipped_kinds: frozenset[str] = frozenset()
    failed: frozenset[tuple[str, str | None]] = frozenset()  # labels and kinds, on earlier samples
    findings: list[Finding] = field(default_factory=list)
    informative: bool = False  # something was compared that all zeros would not have passed
    left_out: Counter[str] = field(default_factory=Counter)
    notes: dict[str, None] = field(default_factory=dict)
    hints: dict[str, None] = field(default_factory=dict)
    kind: str | None = None
    variant: str = ""
    tensors: Sequence[Tensor] | None = None


@dataclass(frozen=True)
class Forward:
    """A call that can be differentiated."""

    values: Values
    roots: Mapping[str, Tensor]
    arguments: Sequence[Tensor]


class Trial:
    def __init__(self, bench: Bench, sample: Sample, log: Log) -> None:
        self.bench, self.sample, self.log = bench, sample, log
        self.subject, self.device = bench.subject, bench.device

    def on(self, sample: Sample) -> Trial:
        return Trial(self.bench, sample, self.log)

    @property
    def oracle(self) -> Oracle:
        return self.bench.oracle(self.sample)

    def place(self) -> list[Tensor]:
        return self.bench.place(self.sample)

    def call(self, tensors: Sequence[Tensor] | None = None, invoke: Invoke | None = None) -> Values:
        self.log.tensors = tensors
        return self.bench.call(self.sample, self.place() if tensors is None else tensors, invoke)

    def first_call(self) -> Values:
        """The plain call, made only within the op's domain. Raises OutOfDomain."""
        if self.subject.reference:
            self.oracle  # noqa: B018
            return self.call()
        try:
            return self.bench.first_calls.pop(self.sample, None) or self.call()
        except SubjectRaised:
            if self.sample.kind != "base":  # a subject that rejects its plainest sample just fails
                self.oracle  # noqa: B018
            raise

    @cached_property
    def plain(self) -> Values:
        return self.bench.snapshot(self.first_call())

    # Gradients

    @cached_property
    def wanted(self) -> list[int]:
        return (
            []
            if self.subject.differentiable is False
            else [i for i, s in enumerate(self.sample.slots) if s.grad]
        )

    def forward(
        self, tensors: Sequence[Tensor] | None = None, wanted: Sequence[int] | None = None
    ) -> Forward:
        """Raises NotApplicable for a subject with no backward."""
        if not self.wanted:
            declared = self.subject.differentiable is False
            raise NotApplicable("declared not differentiable" if declared else "no input has a gradient")
        placed = self.place() if tensors is None else tensors
        arguments, roots = tracked(
            self.sample, placed, wanted or self.wanted, self.bench.mutated(self.sample)
        )
        with self._unless_forward_only():
            return Forward(self.call(arguments), roots, arguments)

    def backward(
        self, forward: Forward, cotangents: Mapping[str, Tensor] | None = None, *, keep: bool = False
    ) -> Values:
        given = self.placed_cotangents(forward) if cotangents is None else cotangents
        if not given:
            raise NotApplicable("it is forward-only: no output has a gradient function")
        with self._unless_forward_only():
            gradients: Values = self.bench.guarded(
                lambda: backward(forward.values, forward.roots, given, keep=keep)
            )
        return gradients

    @contextmanager
    def _unless_forward_only(self) -> Iterator[None]:
        try:
            yield
        except SubjectRaised as error:
            if self.subject.differentiable is None and _NO_BACKWARD.search(str(error.__cause__)):
                raise NotApplicable(
                    f"it is forward-only: {str(error.__cause__).splitlines()[0]:.120}"
                ) from None
            raise

    def cotangents(self, forward: Forward) -> dict[str, Tensor]:
        """A random output gradient, on the CPU, for each output that has a gradient function."""
        found = {}
        for label in differentiable_labels(forward.values):
            output = forward.values[label]
            key = (label, output.shape, output.dtype)
            if key not in self.sample.memo:
                generator = torch.Generator().manual_seed(seed_from(self.sample.seed, label))
                work = torch.complex64 if output.is_complex() else torch.float32
                drawn = torch.randn(output.shape, generator=generator, dtype=work, device="cpu")
                self.sample.memo[key] = drawn.to(output.dtype)
            found[label] = self.sample.memo[key]
        return found

    def placed_cotangents(
        self, forward: Forward, cotangents: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        given = cotangents or self.cotangents(forward)
        return {label: g.to(forward.values[label].device, copy=True) for label, g in given.items()}

    def gradient_oracle(
        self,
        forward: Forward,
        cotangents: Mapping[str, Tensor] | None = None,
        autocast: torch.dtype | None = None,
    ) -> Oracle:
        """By the reference's autograd or, where it has none, by the subject's own in a wider dtype."""
        given = cotangents or self.cotangents(forward)
        wanted = [i for i, slot in enumerate(self.sample.slots) if GRAD + slot.name in forward.roots]
        renamed = aligned({label: given.get(label) for label in forward.values}, self.oracle.exact)
        place = self.subject, self.sample, self.device.torch_device, self.bench.home
        try:
            return Oracle(
                *place,
                Question(
                    {k: g for k, g in renamed.items() if g is not None}, wanted, autocast, self.oracle.exact
                ),
            )
        except (NoGradient, OutOfDomain) as error:
            if isinstance(error, OutOfDomain) and not _NO_BACKWARD.search(str(error.__cause__)):
                raise
        try:
            return Oracle(*place, Question(given, wanted, autocast, self.oracle.exact), by_itself=True)
        except NoGradient as error:
            raise OutOfDomain from error

    @cached_property
    def plain_gradients(self) -> Values | None:
        """None where there are none to compare with, which is for the gradient check to explain."""
        self.plain  # noqa: B018
        try:
            return self.bench.snapshot(self.backward(self.forward()))
        except (NotApplicable, SubjectRaised):
            return None

    # Comparisons

    def expect(self, values: Values, oracle: Oracle, *, dtypes: bool = True) -> None:
        """The values are the oracle's."""
        values = aligned(values, oracle.exact)
        if self.report_all(shape_differences(values, oracle.exact, "the reference")):
            return
        host = self.bench.snapshot(values) if self.device.is_accelerator else values
        for label, value in values.items():
            if isinstance(value, Tensor) and self.report_all(self._metadata(label, value, oracle, dtypes)):
                continue
            if self.device.holds_values and oracle.is_independent and not self.subject.is_random(self.sample):
                self._take(self._judge(label, host[label], oracle))

    def _metadata(self, label: str, value: Tensor, oracle: Oracle, dtypes: bool) -> Iterator[Difference]:
        due = oracle.exact[label]
        if not isinstance(due, Tensor):
            return
        if value.device != self.device.torch_device:
            yield wrong_metadata(
                label, f"is on {value.device}, but the inputs are on {self.device.torch_device}"
            )
        if dtypes and (key := (label, due.dtype, value.dtype)) not in self.bench.verified_dtypes:
            dtype = due_dtype(label, value.dtype, self.sample, oracle)
            if dtype is value.dtype:
                self.bench.verified_dtypes.add(key)
            else:
                yield dtype_difference(label, value.dtype, dtype, "the reference")

    def agree(
        self,
        values: Values,
        baseline: Values,
        source: str,
        forward: Forward | None = None,
        cotangents: Mapping[str, Tensor] | None = None,
    ) -> None:
        """The values are those of another run, to within a different order of summation.

        For gradients, give the `forward` that they are of.
        """
        if self.report_all(shape_differences(values, baseline, source, dtypes=True)):
            return
        doubtful = {}
        for label, value in (self.bench.snapshot(values) if self.device.is_accelerator else values).items():
            runs = [as_tensor(on_host(value)), as_tensor(baseline[label])]
            present = next((run for run in runs if run is not None), None)
            if present is None:
                continue
            tensor, due = (
                torch.zeros_like(present) if run is None else run for run in runs
            )  # None is a gradient of 0
            if not len(changed_elements(tensor, due)):
                self.saw({label: due})
                continue
            arrays = as_array(tensor), as_array(due)
            verdict = judge(*arrays, standard_for(label, tensor, self.sample, self.subject))
            if verdict.wrong is None:
                self._take(not verdict.vacuous)
            else:
                doubtful[label] = tensor, due, value_difference(label, *arrays, verdict, source)
        if doubtful:
            self._settle(
                doubtful, self.gradient_oracle(forward, cotangents) if forward else self.oracle, values
            )

    def resembles(self, values: Values, baseline: Values, source: str) -> None:
        """For draws that may differ: the same shapes, and no NaN read from a gap."""
        if self.report_all(shape_differences(values, baseline, source)):
            return
        for label, value in values.items():
            if (
                isinstance(value, Tensor)
                and np.isnan(as_array(value)).any() > np.isnan(as_array(baseline[label])).any()
            ):
                self.fail(
                    Kind.WRONG_VALUE, label, f"holds NaN, but that of {source} does not", error=UNBOUNDED
                )
        self.saw(values)

    def _settle(
        self, doubtful: Mapping[str, tuple[Tensor, Tensor, Difference]], oracle: Oracle, values: Values
    ) -> None:
        """Two runs differ. That is a fault unless both are as right as rounding lets any be."""
        labels = {own: label for label, own in aligned({k: k for k in values}, oracle.exact).items()}
        can_tell = not self.subject.is_random(self.sample) and oracle.is_repeatable
        for own, (*runs, difference) in doubtful.items():
            due = as_tensor(oracle.exact.get(labels.get(own, "")))
            if not can_tell or due is None or due.shape != runs[0].shape:
                self.report(difference)
                continue
            for run in runs:
                outcome = self._judge(labels[own], run, oracle)
                self._take(difference if isinstance(outcome, Difference) else outcome)
                if isinstance(outcome, Difference):
                    break

    def _judge(self, label: str, value: Any, oracle: Oracle) -> Difference | bool:
        # A large sample is slow to rule out noise on, and adds little once its kind has failed.
        is_repeat = (
            label,
            self.log.kind or self.sample.kind,
        ) in self.log.failed and self.sample.elements > _LARGE
        return judge_value(label, value, self.sample, self.subject, oracle, 2 if is_repeat else None)

    def _take(self, outcome: Difference | bool) -> None:
        if isinstance(outcome, Difference):
            self.report(outcome)
        else:
            self.log.informative |= outcome

    def saw(self, values: Values) -> None:
        """A property other than the values was checked on this result, which counts unless it is all zeros."""
        if not self.log.informative:
            tensors = (as_tensor(value) for value in values.values())
            self.log.informative = any(t is not None and (t.is_meta or as_array(t).any()) for t in tensors)

    # Reporting

    def report_all(self, differences: Iterator[Difference]) -> bool:
        found = list(differences)
        for difference in found:
            self.report(difference)
        return bool(found)

    def report(self, difference: Difference) -> None:
        log = self.log
        failure = msgspec.structs.replace(difference.failure, sample=log.kind or self.sample.kind)
        arguments = self.sample.describe(log.tensors)
        log.findings.append(
            Finding(failure, difference.label, self.sample, log.variant, arguments, difference.details)
        )

    def fail(self, kind: Kind, label: str, message: str, *details: str, error: float | None = None) -> None:
        self.report(Difference(label, Failure(kind, f"{label}: {message}", error=error), details))

    def report_raised(self, error: SubjectRaised) -> None:
        assert error.__cause__ is not None
        if isinstance(error.__cause__, torch.OutOfMemoryError) and self.sample.kind == "size":
            self.log.left_out["the device ran out of memory"] += 1
            return
        failure, frames = raised(error.__cause__)
        self.report(Difference("the call", failure, tuple(frames)))

    def skips(self, kind: str) -> bool:
        if kind in self.log.skipped_kinds:
            self.log.notes[f"samples of kind {kind} are skipped by a rule"] = None
        return kind in self.log.skipped_kinds

    @contextmanager
    def variant(
        self, kind: str | None, description: str, *, may_refuse: bool = False, hint: str = ""
    ) -> Iterator[None]:
        """One way to run the sample. Whatever goes wrong in it does not keep the next from being tried."""
        log = self.log
        log.kind, log.variant = kind, description
        self.bench.announce(kind or self.sample.kind, f"{self.sample.name}, with {description}")
        try:
            yield
        except SubjectRaised as error:
            if not may_refuse:
                self.report_raised(error)
                log.hints.update({hint: None} if hint else {})
        except (OutOfDomain, NotApplicable):
            pass  # only values derived from the sample's get here; the sample itself was judged
        finally:
            log.kind, log.variant, log.tensors = None, "", None
