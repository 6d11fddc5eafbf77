"""`ed.xfail` and `ed.skip`, and entries narrowed to a suite's samples."""

import re

import pytest

import everydevice as ed

TESTS = """
import re
import pytest, torch
import everydevice as ed

pytestmark = ed.skip(dtypes=torch.int8, reason="no int8")

@ed.devices("cpu", "meta")
@ed.xfail("meta", raises=RuntimeError, match="item", reason="needs values")
def test_item(device):
    torch.ones(1, device=device).item()

@ed.devices("cpu")
@ed.dtypes("float32", "complex64", "int8")
@ed.xfail("native", dtypes="complex", raises=RuntimeError, match=re.compile("NO KERNEL", re.I), reason="r")
class TestClass:
    def test_subclass(self, device, dtype):
        if dtype.is_complex:
            raise NotImplementedError("no kernel")
    def test_stale(self, device, dtype):
        pass
    def test_other_error(self, device, dtype):
        assert not dtype.is_complex

@pytest.mark.parametrize("name", [pytest.param(n, marks=ed.xfail(reason="r")) for n in ("1/0", "typo")])
def test_unnamed(name):
    eval(name)

@ed.xfail(torch="<2", reason="old torch")
@ed.skip(platforms="windows", modes="inductor", reason="r")
@ed.skip("npu", reason="a declared backend")
def test_elsewhere():
    pass

@ed.xfail(max_error=0.01, reason="r")
@pytest.mark.parametrize("off", [0.001, 0.5])
def test_size(off):
    ed.assert_close(torch.ones(4) + off, torch.ones(4))

def double(x):
    if x.numel() == 0:
        raise ValueError("empty")
    return x * 2

def suite(op, **keywords):
    return ed.op_suite(
        op, inputs=lambda t: (t("n"),), reference=lambda x: x + x, devices=["cpu"], dtypes=["float32"],
        checks=["reference", "layout"], sizes={"n": ed.size(min=0, max=16)}, **keywords,
    )

on_empty = ed.xfail(samples="empty", raises=ValueError, reason="no empty inputs")
test_known_sample = on_empty(suite(double))
test_second_bug = on_empty(suite(lambda x: double(x) + (x.numel() == 1)))
test_fixed_sample = on_empty(suite(lambda x: x * 2))
test_skipped_sample = ed.skip(samples="empty", reason="r")(suite(double))
test_one_check = ed.skip(checks="layout", reason="r")(suite(lambda x: x * 2))
"""
SUITES = """
import os, torch
import everydevice as ed

def kernel(x):
    if x.numel() == 0:
        raise NotImplementedError("no empty inputs")
    wrong = float(os.environ["OFF"]) * (not x.is_contiguous())
    return x * (2 + wrong)

test_op = ed.op_suite(
    kernel, inputs=lambda t: (t("m", "n"),), reference=lambda x: x + x, devices=["cpu"], dtypes=["float32"],
    checks=["reference", "layout"], sizes=dict.fromkeys("mn", ed.size(min=0, max=16)),
)
"""


@pytest.fixture(scope="module")
def verdicts(module_project):
    module_project.write("test_a.py", TESTS)
    module_project.write("known-failures.toml", 'version = 1\nbackends = ["npu"]')
    done = module_project.pytest("--ed-results=results.jsonl")
    assert done.returncode == 1, done.output

    def verdict(case):
        if case["outcome"] == "passed" and case["expected"]:
            return "stale"
        return "known" if case["known"] else case["outcome"]

    return {name: verdict(case) for name, case in module_project.cases().items()}


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("test_item[cpu]", "passed"),
        ("test_item[meta]", "known"),
        ("TestClass::test_subclass[cpu-float32]", "passed"),
        ("TestClass::test_subclass[cpu-complex64]", "known"),
        ("TestClass::test_subclass[cpu-int8]", "skipped"),
        ("TestClass::test_stale[cpu-complex64]", "stale"),
        ("TestClass::test_other_error[cpu-complex64]", "failed"),
        ("test_unnamed[1/0]", "known"),
        ("test_unnamed[typo]", "failed"),
        ("test_elsewhere", "passed"),
        ("test_size[0.001]", "known"),
        ("test_size[0.5]", "failed"),
        ("test_known_sample[reference-cpu-float32]", "known"),
        ("test_known_sample[layout-cpu-float32]", "passed"),
        ("test_second_bug[reference-cpu-float32]", "failed"),
        ("test_fixed_sample[reference-cpu-float32]", "stale"),
        ("test_skipped_sample[reference-cpu-float32]", "passed"),
        ("test_one_check[reference-cpu-float32]", "passed"),
        ("test_one_check[layout-cpu-float32]", "skipped"),
    ],
)
def test_marks(verdicts, name, verdict):
    assert verdicts[name] == verdict


def test_accept_leaves_marked_cases_to_their_marks(module_project, verdicts):
    done = module_project.cli("accept", "results.jsonl", "--reason=r", "--dry-run", "--test=*test_item")
    assert (done.returncode, "needs no change" in done.output) == (0, True)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"dtypes": "flaot32"}, "Did you mean 'float32'"),
        ({"dtype": "float32"}, "Did you mean 'dtypes'"),
        ({"checks": "layot"}, "Did you mean 'layout'"),
        ({"dtypes": []}, "match nothing"),
        ({"raises": ValueError()}, "`raises`"),
        ({"expect": "flaky"}, "takes no `expect`"),
    ],
)
def test_bad_keywords_name_the_line_and_the_cure(keywords, words):
    with pytest.raises(ed.UsageError, match=rf"test_marks\.py:\d+: .*{re.escape(words)}"):
        ed.xfail("cpu", reason="r", **keywords)


def test_a_mark_that_is_not_called_is_refused():
    with pytest.raises(ed.UsageError, match="call it"):
        ed.skip(lambda: None)


def test_a_misspelt_device_stops_the_run(project):
    project.write("test_a.py", "import everydevice as ed\n@ed.skip('rcom', reason='r')\ndef test_a(): pass")
    done = project.pytest()
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    assert "test_a.py:2" in done.output and "Did you mean 'rocm'" in done.output


def test_a_suite_is_accepted_by_sample_and_size_and_cleared_when_fixed(project):
    project.write("test_a.py", SUITES)
    ledger = project.root / "known-failures.toml"

    def run(off):
        return project.pytest("--ed-results=results.jsonl", env={"OFF": str(off)})

    assert run(0.01).returncode == 1
    assert project.cli("accept", "results.jsonl", "--reason=r").returncode == 0
    assert 'samples = ["empty"]' in ledger.read_text() and "max_error" in ledger.read_text()
    assert run(0.012).returncode == 0
    assert run(1).returncode == 1
    assert run(0).returncode == 1
    assert project.cli("accept", "results.jsonl").returncode == 0
    assert ledger.read_text().count("[[known]]") == 1
