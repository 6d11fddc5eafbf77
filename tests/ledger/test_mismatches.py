"""Entries for a suite's wrong values: few, steady from seed to seed, and no excuse for worse."""

import pytest
import torch
from planted_kernels import rms_norm, with_weight
from suite_support import reports

import everydevice as ed

REFERENCE, GRADIENT = (f"t.py::op[{check}-cpu-float32]" for check in ("reference", "gradient"))


def too_large(by):
    return lambda x, w: rms_norm(x, w) * (1 + by)


def tail(value):
    def kernel(x, w):
        y = rms_norm(x, w).clone()
        if x.shape[-1] > 64:
            y[..., 64:] = value
        return y

    return kernel


def cases(desk, kernel, seed=0):
    sizes = {"rows": ed.size(min=1, max=8), "n": ed.size(min=1, max=130)}
    suite = ed.op_suite(kernel, inputs=with_weight, reference=rms_norm, dtypes=["float32"], sizes=sizes)
    return [
        desk.case(f"t.py::op[{check}-cpu-{dtype}]", *report.failure().failures)
        for (check, dtype), report in reports(suite, seed=seed, checks=["reference", "gradient"]).items()
    ]


@pytest.mark.parametrize(
    ("kernel", "worse"),
    [
        (too_large(0.002), [too_large(0.02), tail(0)]),
        (tail(0), [tail(torch.nan), too_large(0.002)]),
    ],
)
def test_one_bug_is_one_entry_for_any_seed_and_excuses_no_other(desk, kernel, worse):
    desk.cli("accept", desk.results(*cases(desk, kernel)), "--reason", "why")
    assert len(desk.entries) == 1
    again = desk.json("accept", desk.results(*cases(desk, kernel, seed=1)))
    assert (again["left"], again["changed"]) == ([], False)
    for other in worse:
        assert not all(map(desk.excuses, cases(desk, other)))


def wrong(desk, node_id, subject, **sizes):
    message = f"{subject}: values differ in 3 of 8"
    return desk.case(node_id, *(desk.wrong(size, sample, message) for sample, size in sizes.items()))


def test_garbage_in_a_gradient_does_not_excuse_it_in_the_output(desk):
    results = desk.results(
        wrong(desk, GRADIENT, "grad of x", tiny=5, small=5, uneven=5, shifted=5, size=5),
        wrong(desk, REFERENCE, "output", tiny=5, small=5, uneven=5, size=5, shifted=1e-3),
        wrong(desk, "t.py::op[reference-cpu-float16]", "output", tiny=5, small=5, uneven=5, shifted=5),
    )
    desk.cli("accept", results, "--reason", "why")
    assert not desk.excuses(wrong(desk, REFERENCE, "output", shifted=1))
    assert not desk.excuses(wrong(desk, "t.py::op[reference-cpu-float16]", "output", size=1))


def test_a_layout_that_fails_in_one_dtype_is_not_excused_in_another(desk):
    first, second = (f"t.py::op[layout-cpu-{dtype}]" for dtype in ("float32", "float16"))
    both = {"transposed": 1, "padded": 1}
    results = desk.results(
        wrong(desk, first, "output", **both), wrong(desk, second, "output", step2=1, **both)
    )
    desk.cli("accept", results, "--reason", "why")
    assert not desk.excuses(wrong(desk, first, "output", step2=1))


@pytest.mark.parametrize(("seen", "garbage"), [(0.45, 1), (0.9, 1e30), (0, 1e-9)])
def test_headroom_stops_short_of_all_zeros_and_of_nan(desk, seen, garbage):
    desk.cli("accept", desk.results(wrong(desk, REFERENCE, "output", base=seen)), "--reason", "why")
    assert desk.excuses(wrong(desk, REFERENCE, "output", base=seen))
    assert not desk.excuses(wrong(desk, REFERENCE, "output", base=garbage))
