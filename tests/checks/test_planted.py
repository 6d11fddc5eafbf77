import pytest
import torch
from planted import declarations, gradients, layouts, memory, numbers, sizes, state  # noqa: F401
from planted_kernels import PAIRS, double, function, matrix
from suite_support import failures, reports

import everydevice as ed


@pytest.mark.parametrize("name", PAIRS)
def test_the_bug_is_caught(name):
    pair = PAIRS[name]
    found = reports(pair.suite(buggy=True), checks=[pair.check])
    assert found
    assert [dtype for (_, dtype), report in found.items() if not report.findings] == []


@pytest.mark.parametrize("name", PAIRS)
def test_the_twin_passes(name):
    pair = PAIRS[name]
    found = reports(pair.suite(buggy=False))
    assert not failures(found), failures(found)
    assert all(report.informative for (check, _), report in found.items() if check == pair.check)


def test_memory_does_not_drop_a_backward_that_raises_only_while_it_watches():
    def backward(grad, x):
        assert not torch._C._len_torch_dispatch_stack()
        return grad * 2

    test = ed.op_suite(function(double, backward), matrix, reference=double)
    assert "AssertionError" in failures(reports(test, checks=["memory"]))
