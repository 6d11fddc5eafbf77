"""`large`: more than 2**31 elements, where a 32-bit index wraps.

The inputs repeat a small sample along one named size. Where the op treats the repeats alike, each must
give the small sample's result, and no reference has to run at full size.
"""

import psutil
import torch
from torch import Tensor

from everydevice.checks.bench import NotApplicable
from everydevice.checks.calls import Values, as_array, as_tensor, labelled, on_host
from everydevice.checks.judging import shape_differences, standard_for, value_difference
from everydevice.checks.oracle import OutOfDomain
from everydevice.checks.trial import Trial
from everydevice.compare.rule import judge
from everydevice.model.cases import Kind
from everydevice.samples.sample import Sample

ELEMENTS = 2**31
_CHUNK = 2**24


def large(trial: Trial) -> None:
    candidates = list(trial.bench.source.resized(trial.sample, ELEMENTS))
    if not candidates:
        raise NotApplicable("no named size may grow far enough to give a tensor of 2**31 elements")
    for one, two, periods in candidates:
        dims = [_grown_dim(a.values, b.values) for a, b in zip(one.slots, two.slots, strict=True)]
        small = trial.on(one)
        twice = trial.on(one.with_values(dict(enumerate(_tiled(small.bench.place(one), dims, 2, "cpu")))))
        try:
            out_dims = _repeating_dims(small.oracle.exact, twice.oracle.exact)
        except OutOfDomain:
            continue
        if out_dims is not None:
            _run(small, dims, periods, out_dims)
            return
    one, two, periods = candidates[0]
    _run(
        trial.on(one),
        [_grown_dim(a.values, b.values) for a, b in zip(one.slots, two.slots, strict=True)],
        periods,
        None,
    )


def _grown_dim(one: Tensor, two: Tensor) -> int | None:
    return next((dim for dim, (a, b) in enumerate(zip(one.shape, two.shape, strict=True)) if a != b), None)


def _tiled(
    tensors: list[Tensor], dims: list[int | None], periods: int, device: torch.device | str
) -> list[Tensor]:
    def tile(tensor: Tensor, dim: int) -> Tensor:
        shape = (*tensor.shape[:dim], periods, *tensor.shape[dim:])
        return tensor.unsqueeze(dim).expand(shape).flatten(dim, dim + 1)

    return [
        t.to(device) if dim is None else tile(t.to(device), dim) for t, dim in zip(tensors, dims, strict=True)
    ]


def _repeating_dims(one: Values, two: Values) -> dict[str, int] | None:
    """For each output, the dim along which two periods give the same twice, if all have one."""
    dims = {}
    for label, value in one.items():
        dim = _grown_dim(value, two[label]) if isinstance(value, Tensor) else None
        twice = None if dim is None else torch.cat([value, value], dim)
        if dim is None or twice is None or twice.shape != two[label].shape:
            return None
        if not torch.allclose(twice.double(), two[label].double(), equal_nan=True):
            return None
        dims[label] = dim
    return dims


def _run(trial: Trial, dims: list[int | None], periods: int, out_dims: dict[str, int] | None) -> None:
    sample, plain = trial.sample, trial.plain
    grown = [s.values for s, dim in zip(sample.slots, dims, strict=True) if dim is not None]
    needed = (
        periods
        * sum(t.nbytes for t in (*grown, *(plain[label] for label in out_dims or ())))
        * (1.5 if out_dims else 3)
    )
    if needed > _free_memory(trial):
        raise NotApplicable(f"it needs about {needed / 2**30:.0f} GiB of free memory")
    with trial.variant("large", f"that sample repeated {periods} times along its named size"):
        tensors = _tiled(trial.place(), dims, periods, trial.device.torch_device)
        values = trial.call(tensors)
        if out_dims is None:
            _against_reference(trial, values, _tiled(trial.place(), dims, periods, trial.bench.home))
        for label, dim in (out_dims or {}).items():
            due = plain[label]
            if values[label].shape != (*due.shape[:dim], periods * due.shape[dim], *due.shape[dim + 1 :]):
                trial.fail(Kind.WRONG_METADATA, label, f"shape is {list(values[label].shape)}")
                continue
            repeats = values[label].unflatten(dim, (periods, -1)).movedim(dim, 0)
            _compare(
                trial,
                sample,
                label,
                repeats,
                due.to(repeats.device).expand(repeats.shape),
                "the small sample's result",
            )


def _against_reference(trial: Trial, values: Values, tensors: list[Tensor]) -> None:
    sample, reference = trial.sample, trial.subject.reference
    if reference is None:
        trial.log.left_out["that mix their repeats, with no reference to compare with"] += 1
        return
    due = labelled(
        reference(sample, tensors, trial.bench.home, sample.dtype),
        sample,
        tensors,
        trial.bench.mutated(sample),
    )
    for difference in shape_differences(values, due, "the reference"):
        trial.report(difference)
    for label in values if not trial.log.findings else ():
        own, theirs = as_tensor(values[label]), as_tensor(due[label])
        if own is not None and theirs is not None:
            _compare(trial, sample, label, own.reshape(-1), theirs.reshape(-1), "the reference")


def _compare(trial: Trial, sample: Sample, label: str, actual: Tensor, due: Tensor, source: str) -> None:
    step = max(1, _CHUNK // max(actual[:1].numel(), 1))
    for start in range(0, len(actual), step):
        own, theirs = actual[start : start + step], due[start : start + step].to(actual.device)
        trial.saw({label: theirs[:1]})
        if not torch.equal(own, theirs):
            arrays = as_array(own), as_array(theirs)
            verdict = judge(*arrays, standard_for(label, on_host(own), sample, trial.subject))
            if verdict.wrong is not None:
                trial.log.variant += f", from repeat or element {start} on"
                trial.report(value_difference(label, *arrays, verdict, source))
                return


def _free_memory(trial: Trial) -> int:
    if hasattr(trial.device.module, "mem_get_info"):
        return int(trial.device.module.mem_get_info()[0])
    return int(psutil.virtual_memory().available)
