import pytest
from planted import declarations, gradients, layouts, memory, numbers, sizes, state  # noqa: F401
from planted_kernels import PAIRS
from suite_support import failures, reports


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
