import json
from collections import Counter

import pytest

from everydevice.errors import UsageError
from everydevice.model.files import GIB
from everydevice.results.load import load_results

# Where the runner's own report differs from a count of the elements.
FOLDED = {
    "generated-ctest-output-junit.xml": {"passed": 1, "failed": 1, "error": 1, "skipped": 2},
    "generated-pytest-rerunfailures.xml": {"passed": 1, "flaky": 1, "failed": 1, "skipped": 2},
    "generated-pytest-xdist-loadgroup.xml": {"passed": 2, "failed": 3, "error": 2},
    "generated-pytest-xdist-worker-exit.xml": {"passed": 2, "crashed": 1},
    "multi-result.xml": {"passed": 1, "failed": 2, "skipped": 1},
    "nextest-quick-junit-reruns.xml": {"passed": 2, "flaky": 1, "failed": 3, "error": 1, "skipped": 1},
    "surefire-flaky-stacktrace.xml": {"flaky": 1},
    "surefire-flakyfailure.xml": {"flaky": 1},
    "testng-pulsar.xml": {"failed": 1},
}


@pytest.fixture
def read(tmp_path):
    def read(content, suite="all"):
        if isinstance(content, str):
            content = f'<testsuites><testsuite name="{suite}">{content}</testsuite></testsuites>'.encode()
        (tmp_path / "junit.xml").write_bytes(content)
        return load_results(tmp_path / "junit.xml")

    return read


def test_files_from_many_runners(shared):
    for name, raw in json.loads((shared / "junit/element-counts.json").read_text()).items():
        counted = {
            "passed": raw["passed"],
            "failed": raw["failed"],
            "error": raw["errors"],
            "skipped": raw["skipped"],
        }
        outcomes = Counter(case.outcome for case in load_results(shared / "junit" / name).cases)
        assert outcomes == Counter(FOLDED.get(name, counted)), name


def test_pytest_s_xml_tells_what_its_results_file_tells(project):
    source = """
        import pytest

        @pytest.fixture
        def spoiled():
            yield
            raise OSError("teardown")

        class TestGroup:
            @pytest.mark.parametrize("x", ["a.b", "c::d"])
            def test_parameters(self, x):
                assert x == "a.b"

        def test_twice(spoiled):
            raise NotImplementedError("call")

        def test_long():
            raise ValueError("\\n".join(["x" * 600] * 2 + ["the end"]))

        def test_skipped():
            pytest.skip("why")
    """
    project.write("tests/unit/test_a.py", source)
    project.write("tests/test_b.py", "import absent")
    project.pytest("--junitxml=junit.xml", "--ed-results=results.jsonl", "--continue-on-collection-errors")
    theirs, ours = (
        {c.id: c for c in load_results(project.root / n).cases} for n in ("junit.xml", "results.jsonl")
    )
    assert {id: case.outcome for id, case in theirs.items()} == {
        id: case.outcome for id, case in ours.items()
    }
    long = "tests/unit/test_a.py::test_long"
    assert theirs[long].failures[0].message == ours[long].failures[0].message
    twice = theirs["tests/unit/test_a.py::test_twice"].failures
    assert [(f.kind, f.raises, f.message) for f in twice] == [
        ("not implemented", "NotImplementedError", "call"),
        ("raised", "OSError", "teardown"),
    ]
    assert theirs["tests/test_b.py"].failures[0].message == "No module named 'absent'"


@pytest.mark.parametrize("suite", ["pytest", "all"])
@pytest.mark.parametrize(
    "other", ["", "<skipped/>", '<failure message="two"/>', '<flakyFailure message="two"/>']
)
def test_a_failure_is_never_lost_to_a_duplicate_name(read, suite, other):
    elements = [
        '<testcase name="a"><failure message="one"/></testcase>',
        f'<testcase name="a">{other}</testcase>',
    ]
    for order in (elements, elements[::-1]):
        [case] = read("".join(order), suite).cases
        assert case.outcome == "failed"
        assert {failure.message for failure in case.failures} == {"one", "two"} if "two" in other else {"one"}


def test_attempts_fold_into_one_case(read):
    empty, failed = '<testcase name="a"/>', '<testcase name="a"><failure message="x"/></testcase>'
    for xml, suite, outcome, attempts in (
        (empty * 2, "pytest", "flaky", ["failed", "passed"]),
        (empty * 2 + failed, "pytest", "failed", ["failed"] * 3),
        (empty * 2, "jest", "passed", []),
        (f'{empty}</testsuite><testsuite name="pytest">{empty}', "pytest", "passed", []),
        ('<testcase name="a"><rerun message="x"/></testcase>', "all", "flaky", ["failed", "passed"]),
        ('<testcase name="a"><failure/><rerunFailure/></testcase>', "all", "failed", ["failed"] * 2),
    ):
        [case] = read(xml, suite).cases
        assert (case.outcome, [attempt.outcome for attempt in case.attempts]) == (outcome, attempts)


def test_failures_outside_a_failure_element_or_a_case(read):
    results = read('<testcase name="a" status="failed"/><error message="cannot start"/><testcase time="0"/>')
    assert [(case.id, case.outcome) for case in results.cases] == [("a", "failed"), ("all", "error")]
    assert not results.complete
    nested = read('<testcase name="a"><testcase name="b"><failure/></testcase></testcase>')
    assert [case.outcome for case in nested.cases] == ["passed", "failed"]


def test_nothing_is_lost_where_the_parser_pauses(read):
    suites = (
        f'<testsuite><testcase name="a{n}"><failure>{"x" * (n * 37 % 900)}!</failure></testcase>'
        f'<testsuite><testcase name="b{n}"/></testsuite></testsuite>'
        for n in range(2000)
    )
    cases = read("".join(suites)).cases
    assert Counter(case.outcome for case in cases) == {"failed": 2000, "passed": 2000}
    assert all(case.detail.endswith("!") for case in cases if case.failures)


def test_encodings_and_line_ends(read):
    xml = '<?xml version="1.0" encoding="{}"?>\r\n<testsuite><testcase name="é" time="1,5"/></testsuite>'
    for declared, codec in (("utf-8", "utf-8-sig"), ("utf-16", "utf-16"), ("iso-8859-1", "latin-1")):
        assert [case.id for case in read(xml.format(declared).encode(codec)).cases] == ["é"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'<testsuite><testcase name="a"/>', "cut short"),
        (b"<testsuite/><testsuite/>", "not well-formed"),
        (b'<?xml version="1.0" encoding="no"?><testsuite/>', "unknown encoding"),
        (b"<html><body/></html>", "root element is 'html'"),
        (b"\x89PNG\r\n", "not UTF-8 text"),
        (b"3 passed in 0.1s\n", "not a results file"),
        (b'<!DOCTYPE t [<!ENTITY a "b">]><testsuite name="&a;"/>', "entity declarations"),
        ('<!DOCTYPE t [<!ENTITY a SYSTEM "a.txt">]><testsuite/>'.encode("utf-16"), "entity declarations"),
        (b"<testsuite>" * 1_000_000, "deeper than the limit of 100"),
        (b"<testsuite><testcase>" + b"<a>" * 99 + b"</a>" * 99 + b"</testcase></testsuite>", "deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_by_name(read, content, cause):
    with pytest.raises(UsageError, match=rf"junit\.xml.*: .*{cause}"):
        read(content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.xml").open("wb") as file:
        file.truncate(GIB + 1)
    with pytest.raises(UsageError, match=r"huge\.xml: larger than the limit of 1 GiB"):
        load_results(tmp_path / "huge.xml")
