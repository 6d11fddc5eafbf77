"""Holding labelled values to the oracle's: their structure, their metadata, then their numbers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everydevice.checks.calls import AFTER, GRAD, Values, as_array, as_tensor
from everydevice.checks.jitter import noises
from everydevice.checks.oracle import Oracle
from everydevice.checks.subject import Loosening, Subject
from everydevice.compare.rule import Array, Standard, Verdict, judge
from everydevice.compare.where import describe_cluster
from everydevice.model.cases import Failure, Kind
from everydevice.samples.sample import Sample, dtype_name, is_inexact

_EPS32 = 2**-23
_TF32_EPS = 2**-10
_WITHOUT_B = 8
_OVERFLOWS_EXP = 30  # with inputs beyond this, a reference's inf may be its own overflow
_FEW_ELEMENTS = 16


@dataclass(frozen=True)
class Difference:
    label: str
    failure: Failure
    details: tuple[str, ...] = ()


def wrong_metadata(label: str, message: str) -> Difference:
    return Difference(label, Failure(Kind.WRONG_METADATA, f"{label}: {message}"))


def aligned(values: Values, exact: Values) -> Values:
    """`values` under the reference's labels, where one works in place and the other returns its result."""
    in_place = [label for label in values if label.endswith(AFTER)]
    if not in_place:
        return values
    returned = [label for label in exact if not label.endswith(AFTER)]
    if len(in_place) == len(values) == len(returned) == len(exact):
        return dict(zip(returned, values.values(), strict=True))
    return {label: v for label, v in values.items() if label in exact or (returned and label not in in_place)}


def shape_differences(
    values: Values, expected: Values, source: str, *, dtypes: bool = False
) -> Iterator[Difference]:
    if values.keys() != expected.keys():
        own, theirs = (", ".join(labels) or "nothing" for labels in (values, expected))
        yield wrong_metadata("the result", f"has {own}, but {source} has {theirs}")
        return
    for label, value in values.items():
        tensor, due = as_tensor(value), as_tensor(expected[label])
        if tensor is not None and due is not None:
            if tensor.shape != due.shape:
                yield wrong_metadata(
                    label, f"shape is {list(tensor.shape)}, but {source} gives {list(due.shape)}"
                )
            elif dtypes and tensor.dtype is not due.dtype:
                yield dtype_difference(label, tensor.dtype, due.dtype, source)
        elif (tensor is None) != (due is None) and not label.startswith(GRAD):
            kinds = [type(leaf).__name__ for leaf in (value, expected[label])]
            yield wrong_metadata(label, f"is a {kinds[0]}, but {source} gives a {kinds[1]}")


def dtype_difference(label: str, dtype: torch.dtype, due: torch.dtype, source: str) -> Difference:
    return wrong_metadata(label, f"dtype is {dtype_name(dtype)}, but {source} gives {dtype_name(due)}")


def due_dtype(label: str, dtype: torch.dtype, sample: Sample, oracle: Oracle) -> torch.dtype:
    """What the reference returns in the test dtype, or, where it lacks that, in float32 rounded to it."""
    due = (oracle.native or oracle.single or {}).get(label)
    if not isinstance(due, Tensor):
        return dtype
    if oracle.native or due.dtype not in (torch.float32, torch.complex64) or dtype is due.dtype:
        return due.dtype
    real = sample.dtype.to_real()
    return real if due.dtype is torch.float32 else real.to_complex() if real is torch.float16 else due.dtype


def precision_of(dtype: torch.dtype, sample: Sample, subject: Subject) -> float:
    """The coarsest eps involved: a float32 sum of bfloat16 products is no finer than they are."""
    dtypes = {sample.dtype, *(slot.values.dtype for slot in sample.slots)}
    involved = [d for d in dtypes if is_inexact(d)] + [dtype] * (dtype.is_floating_point or dtype.is_complex)
    eps = max((torch.finfo(d).eps for d in involved), default=_EPS32)
    return max(eps, _TF32_EPS) if subject.tf32 and eps == _EPS32 else eps


def standard_for(label: str, tensor: Tensor, sample: Sample, subject: Subject) -> Standard:
    loosening = _loosening(subject, label)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return Standard(0, 0, 0, rtol=loosening.rtol, atol=loosening.atol)
    eps, info = precision_of(tensor.dtype, sample, subject), torch.finfo(tensor.dtype)
    # Sums are taken in float32 or wider, and one taken term by term errs as the root of its length.
    gain = max(32, math.sqrt(sample.elements))
    relative = gain * min(eps, _EPS32)
    is_gradient = label.startswith(GRAD)
    if eps > _EPS32:
        relative += eps * (2 if tensor.dtype.itemsize > 1 else 0.6)
        # Here |R| may be just what cancellation left, so P counts at the dtype's own precision.
        if is_gradient or tensor.numel() < _FEW_ELEMENTS:
            gain += _gain_in_own_precision(eps)
    subnormal = info.smallest_normal * (info.eps if tensor.dtype.itemsize <= 2 and info.max < 1e30 else 1)
    atol = loosening.atol + loosening.atol_in_eps * eps
    return Standard(relative, gain, subnormal, info.max, loosening.rtol, atol, by_row=not is_gradient)


def _loosening(subject: Subject, label: str) -> Loosening:
    found = [value for key, value in subject.tolerance.items() if covers(key, label)]
    return found[-1] if found else Loosening()


def covers(key: str, label: str) -> bool:
    """Whether a key of `tolerance` names this label."""
    return key in ("", label) or label.startswith(f"{key}[") or (key == "grad" and label.startswith(GRAD))


def judge_value(
    label: str, value: Any, sample: Sample, subject: Subject, oracle: Oracle, patience: int | None = None
) -> Difference | bool:
    """A difference, or whether the agreement says anything. `patience` limits the estimates of noise."""
    expected = oracle.exact[label]
    due = as_tensor(expected)
    if due is None:
        if value == expected or not _is_comparable(value):
            return False
        message = f"{label}: is {value!r:.200}, but the reference gives {expected!r:.200}"
        return Difference(label, Failure(Kind.WRONG_VALUE, message))
    tensor = torch.zeros_like(due, dtype=sample.dtype) if value is None else as_tensor(value)
    assert tensor is not None
    has_nan = sample.kind == "nan"
    if has_nan and not is_inexact(tensor.dtype) and tensor.dtype not in (torch.int64, torch.bool):
        return False  # what NaN rounds to in an integer is not defined
    actual, exact = as_array(tensor), as_array(due)
    standard = standard_for(label, tensor, sample, subject)
    if not isinstance(value, Tensor) and standard.relative:  # a Python number came from a narrower tensor
        standard = standard_for(
            label, tensor.to(sample.dtype if is_inexact(sample.dtype) else torch.float32), sample, subject
        )
    verdict = judge(actual, exact, standard)
    if verdict.wrong is None and (has_nan or verdict.vacuous or np.isfinite(exact.flat[0])):
        return not verdict.vacuous
    standard = _in_context(standard, sample, oracle)
    if has_nan and verdict.wrong is not None:
        exact = _unless_independent_of_nan(label, actual, exact, oracle)
    eps = precision_of(tensor.dtype, sample, subject)
    is_gradient = label.startswith(GRAD)
    if standard.relative:
        standard = _with_what_jitter_misses(standard, tensor, eps, sample, oracle, is_gradient=is_gradient)
    verdict = judge(
        actual,
        exact,
        standard,
        islice(noises(label, exact, oracle.reruns, eps, thorough=is_gradient), patience),
    )
    if verdict.wrong is None:
        return not verdict.vacuous
    if value is None:
        return Difference(
            label, Failure(Kind.WRONG_VALUE, f"{label}: is None, but the reference's is not 0", error=1)
        )
    return value_difference(label, actual, exact, verdict, "the reference")


def _is_comparable(value: object) -> bool:
    """A dtype or a device differs between the runs, and so does an object that equals only itself."""
    if isinstance(value, torch.dtype | torch.device):
        return False
    return isinstance(value, Enum) or any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])


def _with_what_jitter_misses(
    standard: Standard, tensor: Tensor, eps: float, sample: Sample, oracle: Oracle, *, is_gradient: bool
) -> Standard:
    """Jitter follows the reference's operations, and cannot see what a fused kernel rounds inside."""
    relative, gain, floor = standard.relative, standard.gain, 0.0
    single = min(eps, _EPS32)
    largest = oracle.largest_input if math.isfinite(oracle.largest_input) else 1
    if oracle.rounded is None:  # nor is there a B to show it, so only gross errors count
        relative *= _WITHOUT_B if eps <= _EPS32 else 1
        gain = max(_WITHOUT_B * gain if eps <= _EPS32 else gain, _gain_in_own_precision(eps))
        floor += 2**-11 * min(1, largest) * (eps > _EPS32)
    if not any(is_inexact(slot.values.dtype) for slot in sample.slots):  # there is no input to jitter
        floor += eps
    # Rows picked by an index repeat, and a sum of equal terms rounds one way, so errs as its length.
    indices = (slot.values for slot in sample.slots if slot.values.dtype in (torch.int32, torch.int64))
    relative += single * max((index.numel() for index in indices), default=0) / 16
    if is_gradient:
        # A backward may start from the rounded output, as in 1 - y, and pass through subnormals.
        floor += eps * oracle.weighted_output(tensor.numel()) + torch.finfo(tensor.dtype).smallest_normal / 4
        # It may work out exp(q . k - lse) anew, from rounded products of its inputs.
        relative += min(single * min(largest, 1e9) ** 2, 2**-8)
        # The backward of logsumexp is exp(x - y), where y is rounded, and about the largest input.
        if (peak := oracle.largest_reduced(tensor.numel())) <= largest + math.log(tensor.numel()):
            relative += min(eps / 2 * peak, 2**-4)
        if oracle.rounded is None or sample.kind == "expanded":  # one value may sit where the slope is 0
            floor += 4 * single
    return replace(standard, relative=relative, gain=gain, smallest=standard.smallest + floor)


def _gain_in_own_precision(eps: float) -> float:
    """P is for a jitter of float32's size. This scales it to a 16-bit dtype's."""
    return 1.5 * min(eps, 2**-7) / _EPS32


def _in_context(standard: Standard, sample: Sample, oracle: Oracle) -> Standard:
    largest = oracle.largest_input
    floor = _EPS32**2 * min(1, largest) if standard.relative > _EPS32 and math.isfinite(largest) else 0
    is_formula = oracle.has_reference and math.isfinite(largest)
    first_with_nan = (
        next((i for i, slot in enumerate(sample.slots) if slot.values.isnan().any()), 0)
        if math.isnan(largest)
        else 0
    )
    return replace(
        standard,
        smallest=standard.smallest + floor,
        nan_is_undefined=is_formula,
        inf_is_undefined=is_formula and largest > _OVERFLOWS_EXP,
        # Masking by multiplying or adding spreads a NaN in the keys or weights further than skipping does.
        nan_may_spread=any(is_inexact(slot.values.dtype) for slot in sample.slots[:first_with_nan]),
    )


def _unless_independent_of_nan(label: str, actual: Array, exact: Array, oracle: Oracle) -> Array:
    """The reference's NaN may come from 0 * NaN, in terms that a kernel rightly skips."""
    tensors = [as_tensor(values.get(label)) for values in oracle.without_nan]
    first, *others = (None if tensor is None else as_array(tensor) for tensor in tensors)
    if first is None or any(other is None or other.shape != exact.shape for other in (first, *others)):
        return exact
    independent = np.logical_and.reduce([other == first for other in others])
    # torch's attention gives a row of zeros for a NaN query, as if it were masked. A NaN there is right.
    is_wiped = (exact == 0).all(-1, keepdims=True) & (first != 0) & (exact.ndim > 2)
    exact = np.where(np.isnan(exact) & np.isfinite(actual) & independent, first, exact)
    return np.where(is_wiped & np.isnan(actual), np.nan, exact)


def value_difference(label: str, actual: Array, exact: Array, verdict: Verdict, source: str) -> Difference:
    assert verdict.wrong is not None
    count = int(verdict.wrong.sum())
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(actual.astype(complex) - exact), nan=np.inf)
    place = np.unravel_index(np.argmax(np.where(verdict.wrong, gaps, -1)), exact.shape)
    message = f"{label}: values differ from {source} in {count} of {exact.size} elements"
    cluster = describe_cluster(torch.from_numpy(verdict.wrong))
    details = [f"where: {cluster}"] if cluster else []
    index = [int(i) for i in place]
    details.append(f"worst: at {index} it is {actual[place]:.7g}, but {source} gives {exact[place]:.7g}")
    if math.isfinite(verdict.observed):
        details.append(
            f"{verdict.measure} error: {verdict.observed:.3g} observed, {verdict.allowed:.3g} allowed"
        )
    else:
        details.append("error: a NaN or inf observed on one side only, none allowed")
    return Difference(label, Failure(Kind.WRONG_VALUE, message, error=verdict.relative), tuple(details))
