"""Gradients against finite differences of the subject's own forward, along one random direction for each input."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from everydevice.checks.bench import SubjectRaised
from everydevice.checks.calls import (
    CPU,
    GRAD,
    Values,
    backward,
    differentiable_labels,
    labelled,
    on_host,
    tracked,
)
from everydevice.checks.oracle import Oracle, Route
from everydevice.checks.trial import Forward, Trial
from everydevice.model.cases import Kind
from everydevice.samples.layouts import copy_to
from everydevice.samples.values import EXTREME

_MOST_ELEMENTS = 20_000
_STEPS = (2**-20, 2**-13, 2**-9, 2**-6, 2**-4)  # of an input's spread; a kernel may round to float32 inside


def compare(trial: Trial, forward: Forward, oracle: Oracle) -> None:
    sample = trial.sample
    if sample.elements > _MOST_ELEMENTS or sample.kind in EXTREME or trial.log.findings:
        return
    route = oracle.route
    if (
        trial.subject.is_random(sample) or oracle.has_reference
    ):  # only the subject itself draws the same numbers
        route = Route(trial.subject.invoke, trial.device.torch_device, None)
    probe = _Probe(trial, route, trial.cotangents(forward))
    wanted = [index for index in trial.wanted if GRAD + sample.slots[index].name in forward.roots]
    try:
        gradients = probe.gradients(wanted)
        for index in wanted:
            label = GRAD + sample.slots[index].name
            probe.judge(index, label, gradients[label])
    except SubjectRaised:
        trial.log.notes["some samples raise when moved a little, so have no finite differences"] = None


class _Probe:
    def __init__(self, trial: Trial, route: Route, cotangents: Mapping[str, Tensor]) -> None:
        self._trial, self._route = trial, route
        self._cotangents = {label: _wide(g) for label, g in cotangents.items()}
        self._generator = torch.Generator().manual_seed(trial.sample.seed)
        self._mutated = trial.bench.mutated(trial.sample)
        self._point = [slot.values.to(route.dtype_for(slot.values.dtype)) for slot in trial.sample.slots]
        for index in trial.wanted:  # off any tie, where the slope has no one value
            values = self._point[index]
            self._point[index] = (values * (1 + 2**-10 * self._direction(values).real)).to(values.dtype)

    def _direction(self, like: Tensor) -> Tensor:
        drawn = torch.randn(like.shape, generator=self._generator, dtype=_wide(like).dtype, device=CPU)
        is_symmetric = like.dim() > 1 and like.shape[-1] == like.shape[-2] and torch.equal(like, like.mH)
        return (drawn + drawn.mH) / 2 if is_symmetric else drawn

    def _call(self, tensors: Sequence[Tensor]) -> Values:
        trial, route = self._trial, self._route
        if trial.subject.is_random(trial.sample):
            trial.bench.reseed(trial.sample.seed)
        dtype = route.dtype_for(trial.sample.dtype)
        returned = trial.bench.guarded(lambda: route.invoke(trial.sample, tensors, route.device, dtype))
        return labelled(returned, trial.sample, tensors, self._mutated)

    def _placed(self, changed: Mapping[int, Tensor]) -> list[Tensor]:
        return [copy_to(changed.get(i, tensor), self._route.device) for i, tensor in enumerate(self._point)]

    def gradients(self, wanted: Sequence[int]) -> Values:
        arguments, roots = tracked(self._trial.sample, self._placed({}), wanted, self._mutated)
        values = self._call(arguments)
        labels = [label for label in differentiable_labels(values) if label in self._cotangents]
        self._cotangents = {label: self._cotangents[label] for label in labels}
        given = {
            label: g.to(values[label].device, values[label].dtype, copy=True)
            for label, g in self._cotangents.items()
        }
        found: Values = self._trial.bench.guarded(lambda: backward(values, roots, given))
        return found

    def judge(self, index: int, label: str, gradient: Tensor | None) -> None:
        point = self._point[index]
        if not point.numel():
            return
        wide = _wide(point)
        gradient = torch.zeros_like(wide) if gradient is None else _wide(gradient)
        spread = float(wide.std()) if wide.numel() > 1 else 0
        direction = self._direction(point) * (spread or float(wide.abs().max()) or 1)
        eps = torch.finfo(point.dtype).eps
        gaps = []
        for step in (step for step in _STEPS if step > 4 * eps):
            up, down = ((wide + sign * step * direction).to(point.dtype) for sign in (1, -1))
            terms = (gradient.conj() * (_wide(up) - _wide(down))).real / step
            rise, size = self._rise(index, up, down)
            claimed, slope, scale = float(terms.sum()), rise / step, float(terms.norm())
            if not math.isfinite(claimed - slope):
                return
            if abs(claimed - slope) <= max(1e-3, 4 * eps) * max(scale, abs(slope)):
                self._trial.log.informative |= scale > 0
                return
            gaps.append((claimed - slope, 4 * max(eps, 2**-23) * size / step, claimed, slope))
        # Convict only where two steps agree on the gap, well above what rounding could make of it.
        for (gap, _, _, _), (next_gap, noise, claimed, slope) in pairwise(gaps):
            if abs(gap - next_gap) + noise < 0.1 * abs(gap):
                detail = f"along a random direction it gives a slope of {claimed:.6g}, but the forward's is {slope:.6g}"
                error = abs(gap) / max(abs(slope), abs(claimed))
                self._trial.fail(
                    Kind.WRONG_VALUE, label, "differs from finite differences", detail, error=error
                )
                return

    def _rise(self, index: int, up: Tensor, down: Tensor) -> tuple[float, float]:
        """The change in the loss from `down` to `up`, and the size of the terms that were subtracted."""
        above = {
            k: _wide(v) for k, v in self._call(self._placed({index: up})).items() if k in self._cotangents
        }
        below = self._call(self._placed({index: down}))
        rise = size = 0.0
        for label, cotangent in self._cotangents.items():
            if not above[label].shape == below[label].shape == cotangent.shape:
                return math.nan, 0
            rise += float((cotangent.conj() * (above[label] - _wide(below[label]))).real.sum())
            size += float((cotangent * above[label]).norm())
        return rise, size


def _wide(tensor: Tensor) -> Tensor:
    host: Tensor = on_host(tensor)
    return host.to(torch.complex128 if tensor.is_complex() else torch.float64, copy=True)
