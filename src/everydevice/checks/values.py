"""`reference` and `gradient`: the results are the reference's."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from everydevice.checks import distribution, second_opinion, slopes
from everydevice.checks.bench import NotApplicable
from everydevice.checks.calls import Values, as_array, differentiable_labels, differing
from everydevice.checks.comparisons import agree, expect
from everydevice.checks.oracle import Oracle
from everydevice.checks.trial import Forward, Trial
from everydevice.model.cases import Kind

_MOST_ALONE = 8
_ONLY_ITSELF = "it ran, but in this dtype the CPU's kernel has only itself to compare with"


def reference(trial: Trial) -> None:
    values = trial.first_call()
    oracle = trial.oracle
    expect(trial, values, oracle)
    if not oracle.has_reference and not trial.subject.trusts_itself:
        trial.note("no reference: values are compared across devices and dtypes only")
    has_opinion = trial.device.name == "cpu" and second_opinion.compare(trial)
    if trial.subject.is_uninitialised and oracle.is_independent:
        trial.log.informative = True
        trial.note("uninitialised: only metadata is compared")
    elif not oracle.is_independent and not has_opinion:
        if trial.subject.trusts_itself:  # there is nothing that its user could add
            raise NotApplicable(_ONLY_ITSELF)
        trial.leave_out("with no other device, dtype or reference to compare with")
    elif trial.subject.is_random(trial.sample):
        trial.note("random: only metadata and the distribution's moments are compared")
        if not trial.log.findings:
            distribution.compare(trial, values)


def gradient(trial: Trial) -> None:
    sample = trial.sample
    if trial.subject.differentiable is False or not trial.wanted:
        trial.forward()  # raises, with the reason
    if sample.kind == "huge":  # products of such values saturate, and leave a backward only its rounding
        return
    if sample.kind in ("nan", "inf", "minus_inf") or not trial.oracle.is_finite:
        trial.leave_out("whose results hold NaN or inf, where gradients are not defined")
        return
    if sample.kind in ("highest", "lowest", "limits") and _overflows_inside(trial.oracle):
        trial.leave_out("on which the reference itself overflows in this dtype")
        return
    forward = trial.forward()
    if not _reaches_outputs(trial, forward):
        return
    gradients = trial.backward(forward)
    _judge(trial, forward, gradients)
    if sample.kind == "base":
        if len(trial.wanted) > 1:
            _each_input_alone(trial, trial.bench.snapshot(gradients))
        if not (trial.log.findings or trial.subject.trusts_itself or trial.subject.is_random(sample)):
            _each_output_alone(trial, trial.cotangents(forward))


def _overflows_inside(oracle: Oracle) -> bool:
    """As a norm's squares do. The forward is then excused by the reference's own error, and has no slope."""
    narrow = (oracle.rounded or {}) if oracle.has_reference else {}
    pairs = [
        (as_array(narrow[label]), as_array(exact))
        for label, exact in oracle.exact.items()
        if isinstance(exact, Tensor) and isinstance(narrow.get(label), Tensor) and exact.numel()
    ]
    return any(a.shape == b.shape and not np.allclose(a, b, 0, np.abs(b).max() / 4) for a, b in pairs)


def _each_input_alone(trial: Trial, judged: Values) -> None:
    """A backward may get its flags for the gradients that are needed mixed up."""
    for index in trial.wanted[:_MOST_ALONE]:
        with trial.variant(None, f"only {trial.sample.slots[index].name} requiring a gradient"):
            forward = trial.forward(wanted=[index])
            gradients = trial.backward(forward)
            is_new = any((g is None) != (judged[label] is None) for label, g in gradients.items())
            if is_new or differing(gradients, judged):
                _judge(trial, forward, gradients)


def _each_output_alone(trial: Trial, cotangents: Mapping[str, Tensor]) -> None:
    """A backward may be handed None for an output that the loss does not use."""
    for label in list(cotangents)[:_MOST_ALONE] if len(cotangents) > 1 else ():
        with trial.variant(None, f"a gradient for {label} only"):
            zeros = {k: g if k == label else torch.zeros_like(g) for k, g in cotangents.items()}
            forward = trial.forward()
            due = trial.bench.snapshot(trial.backward(forward, trial.placed_cotangents(forward, zeros)))
            forward = trial.forward()
            found = trial.backward(forward, trial.placed_cotangents(forward, {label: cotangents[label]}))
            agree(trial, found, due, "a backward given zeros for the others", forward, zeros)


def _reaches_outputs(trial: Trial, forward: Forward) -> bool:
    if differentiable_labels(forward.values):
        trial.bench.has_backward = True
        return True
    if _is_early_return(trial, forward):
        return False
    if not (
        trial.subject.differentiable
        or (trial.bench.has_backward and trial.subject.reference)
        or _has_one_on_the_cpu(trial)
    ):
        raise NotApplicable("it is forward-only: no output has a gradient function")
    trial.fail(Kind.WRONG_METADATA, "output", "has no gradient function, so no gradient reaches the inputs")
    return False


def _is_early_return(trial: Trial, forward: Forward) -> bool:
    """For an empty call, a kernel may give a constant without running."""
    outputs = [value for value in forward.values.values() if isinstance(value, Tensor)]
    if outputs and not any(output.numel() for output in outputs):
        return True
    return trial.sample.kind == "empty" and (
        not any(root.numel() for root in forward.roots.values())
        or not any(as_array(output).any() for output in outputs)
    )


def _has_one_on_the_cpu(trial: Trial) -> bool:
    if not trial.subject.trusts_itself or trial.device.name == "cpu":
        return False
    return bool(differentiable_labels(trial.on_the_cpu().forward().values))


def _judge(trial: Trial, forward: Forward, gradients: Values) -> None:
    oracle = trial.gradient_oracle(forward)
    was_informative = trial.log.informative
    expect(trial, gradients, oracle, dtypes=False)
    is_random = trial.subject.is_random(trial.sample)
    if is_random or not (oracle.has_reference or (trial.subject.trusts_itself and oracle.is_independent)):
        if not trial.subject.has_slopes and not oracle.is_independent:
            raise NotApplicable(_ONLY_ITSELF)
        if not trial.subject.trusts_itself:
            why = "random" if is_random else "no differentiable reference"
            trial.note(f"{why}: gradients are compared with finite differences")
        trial.log.informative = was_informative  # its own backward in a wider dtype cannot vouch for it
        slopes.compare(trial, forward, oracle)
