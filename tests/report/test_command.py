import json
import re

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace
from report_samples import AWKWARD, CELLS, awkward_run, case, every_status, failing, known, write_run

from everydevice.cli.report import show
from everydevice.report.summary import UNKEPT, Report
from everydevice.results.load import load_results


def report(project, *args):
    done = project.cli("report", *args, "--format", "json")
    document = json.loads(done.stdout)
    assert done.returncode == document["red"]
    return document


def names(cases):
    return [re.search(r"::(\w+)", entry["id"])[1] for entry in cases]


def test_json_counts_outcomes_and_tells_every_status_from_a_pass(project):
    document = report(project, write_run(project, "r.jsonl", every_status()))
    assert document["counts"] == {
        "passed": 9, "failed": 3, "error": 1, "skipped": 2, "crashed": 1,
        "timeout": 1, "flaky": 1, "inconclusive": 1, "not_run": 0,
    }  # fmt: skip
    assert (document["statuses"]["passed"], document["statuses"]["stale"]) == (8, 1)
    assert document["samples"] == {"judged": 30, "left_out": 10}
    assert {row.split("::")[1]: cells["float32"] for row, cells in document["grid"]["cpu"].items()} == CELLS
    assert document["grid"]["sim"] == {"tests/test_ops.py::add": {"float32": "passed"}}
    assert [(group["text"], group["issue"]) for group in document["known"]] == [
        ("No FFT kernels yet", "https://example.org/issues/12")
    ]


@pytest.mark.parametrize("output_format", ["text", "markdown"])
def test_people_are_told_causes_reasons_notes_and_samples(project, output_format):
    done = project.cli("report", write_run(project, "r.jsonl", every_status()), "--format", output_format)
    assert done.returncode == 1
    for due in (
        "8 passed,", "1 passed but expected to fail", "30 judged, 10 left out",
        "crash: SIGFPE", "pytest -k mul",
        "No FFT kernels yet", "Was wrong for bool", "needs LAPACK", "No reference", "Support on sim",
    ):  # fmt: skip
        assert due in done.stdout
    assert re.search(r"::mul`?[ |*]+FAIL[ |*]+FAIL", done.stdout)
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("cases", "options", "status", "headline", "said"),
    [
        ([case("a")], {}, 0, "Passed", "1 passed"),
        ([case("a"), known("b")], {}, 0, "Passed, with known failures", "1 known to fail"),
        ([case("a"), known("b", outcome="flaky")], {}, 0, "Passed, with known failures", "1 case, flaky"),
        ([case("a", expected="skip")], {}, 0, "Passed", "listed to be skipped"),
        ([case("a", "skipped")], {}, 0, "Nothing was checked", "1 skipped"),
        ([case("a", expected="crash")], {}, 1, "Failed", "listed as crash"),
        ([failing("a", "new", expected="fail", reason="old")], {}, 1, "Failed", "for another failure: old"),
        ([case("a"), case("b", "inconclusive")], {}, 1, "Failed", "No sample of tests/test_ops.py::b"),
        ([case("a")], {"problems": ["a worker was lost"]}, 1, "Failed", "a worker was lost"),
        ([case("a")], {"end": False}, 1, "Incomplete", "no end line"),
        ([case("a"), case("b", "not_run")], {}, 1, "Incomplete", "1 case did not run"),
        ([case("a")], {"shard": [2, 3]}, 1, "Incomplete", "2 shards: 1/3, 3/3"),
        ([], {}, 1, "Incomplete", "holds no cases"),
    ],
)
def test_green_means_checked(project, cases, options, status, headline, said):
    done = project.cli("report", write_run(project, "r.jsonl", cases, **options))
    assert (done.returncode, done.stdout.split("\n")[0]) == (status, headline)
    assert said in done.stdout


def test_shards_add_up_and_a_file_named_twice_counts_once(project):
    write_run(project, "1.jsonl", [case("a")], shard=[1, 2], job="linux")
    write_run(project, "2.jsonl", [], shard=[2, 2], job="linux")
    write_run(project, "mac.jsonl", [case("a")], shard=[2, 2], job="mac")
    whole = report(project, "1.jsonl", "2.jsonl", project.root / "1.jsonl")
    assert (whole["total"], whole["red"]) == (1, False)
    mixed = report(project, "1.jsonl", "2.jsonl", "mac.jsonl")
    assert mixed["problems"] == ["No results for 1 shard of job mac: 1/2."]
    write_run(project, "old.jsonl", [case("b")], shard=[2, 2], job="linux", commit="a" * 40)
    assert not report(project, "1.jsonl", "old.jsonl")["complete"]
    alone = report(project, "1.jsonl", "--lone-shard")
    assert not alone["red"]
    assert "nothing of the other shards" in alone["warnings"][0]


def test_a_pass_in_one_job_does_not_hide_a_failure_in_another(project):
    write_run(project, "mac.jsonl", [failing("a", "boom")], job="mac", commit="a" * 40)
    write_run(project, "linux.jsonl", [case("a")], job="linux", commit="b" * 40)
    document = report(project, "mac.jsonl", "linux.jsonl")
    assert document["grid"]["cpu"]["tests/test_ops.py::a"] == {"float32": "failed"}
    assert document["failures"][0]["cases"][0]["job"] == "mac"
    assert "different commits" in document["warnings"][0]


def test_failures_group_by_cause_and_none_hides_another(project):
    twice = failing("both", "bad pointer 0x7f0000000099")
    twice["failures"].append({"kind": "raised", "message": "out of memory", "raises": "RuntimeError"})
    cases = [
        *(failing(f"gap{n}", "no kernel", kind="not implemented") for n in range(5)),
        *(failing(f"op{n}", f"bad pointer 0x7f00000000{n}1") for n in range(2)),
        twice,
        failing("sum", "off by 0.5", kind="wrong value", error=0.5),
        failing("sum", "off by 0.001", kind="wrong value", error=0.001, dtype="float16"),
        failing("mean", "off by 0.5", kind="wrong value", error=0.5),
        case("bare", "failed", detail="Traceback\nValueError: nothing else"),
    ]
    groups = report(project, write_run(project, "r.jsonl", cases))["failures"]
    assert [names(group["cases"]) for group in groups] == [
        ["op0", "op1", "both"], ["sum", "sum"], ["both"], ["mean"], ["bare"], [f"gap{n}" for n in range(5)],
    ]  # fmt: skip
    assert groups[4]["text"] == "ValueError: nothing else"


def test_comparison_sorts_every_change(project):
    def mismatch(name, error):
        return failing(name, f"off by {error}", kind="wrong value", error=error)

    pairs = {
        "broken": (case("broken"), failing("broken", "boom")),
        "different": (mismatch("different", 1e-6), mismatch("different", 1e3)),
        "unchecked": (failing("unchecked", "boom"), case("unchecked", "skipped")),
        "removed": (case("removed"), None),
        "excused": (case("excused"), known("excused")),
        "fixed": (failing("fixed", "boom"), case("fixed")),
        "added": (None, case("added")),
        "other": (case("other", "skipped"), case("other")),
        "wobble": (mismatch("wobble", 0.2), mismatch("wobble", 0.3)),
    }
    write_run(project, "old.jsonl", [old for old, _ in pairs.values() if old], job="before", end=False)
    write_run(project, "new.jsonl", [new for _, new in pairs.values() if new], job="after")
    comparison = report(project, "new.jsonl", "--compare", "old.jsonl")["comparison"]
    for kind in pairs.keys() - {"wobble"}:
        assert names(comparison[kind]) == [kind]
    assert comparison["unchanged"] == 1
    text = project.cli("report", "new.jsonl", "--compare", "old.jsonl").stdout
    assert "The earlier run is incomplete" in text
    assert "::removed[reference-cpu-float32]: was passed, now absent" in text


def test_comparison_keeps_jobs_apart(project):
    for name, job, result in [
        ("a", "mac", failing("t", "boom")), ("b", "linux", case("t")),
        ("c", "mac", case("t")), ("d", "linux", failing("t", "boom")),
    ]:  # fmt: skip
        write_run(project, name, [result], job=job)
    comparison = report(project, "c", "d", "--compare", "a", "--compare", "b")["comparison"]
    assert (comparison["broken"][0]["job"], comparison["fixed"][0]["job"]) == ("linux", "mac")


def test_long_lists_are_cut_visibly_and_markdown_fits_a_comment(project):
    cases = [
        failing(f"t{n}{'x' * 400}", f"cause_{n} " * 200, device=f"device{n % 12}", rerun="y" * 9000)
        for n in range(40)
    ]
    path = write_run(project, "r.jsonl", cases)
    assert "and 30 more causes" in project.cli("report", path).stdout
    assert "cause_39" in project.cli("report", path, "--all").stdout
    markdown = project.cli("report", path, "--format", "markdown").stdout
    assert len(markdown) < 65_536
    assert "and 35 more causes" in markdown
    path = write_run(project, "r.jsonl", [failing("a", "boom", rerun="y" * 70_000)])
    assert project.cli("report", path, "--format", "markdown").stdout.endswith("too long for a comment.\n")


def test_names_and_messages_stay_text(project):
    arguments = (awkward_run(project), "--compare", write_run(project, "old.jsonl", [case(AWKWARD * 2)]))
    formats = ("text", "markdown", "json", "html")
    shown = {name: project.cli("report", *arguments, "--all", "--format", name).stdout for name in formats}
    for text in shown.values():
        assert "@someone" in text
        assert not re.search(r"[\x1b\x9b\u202e]|##\[|^\s*::", text, re.MULTILINE)
    assert json.loads(shown["json"])["failures"][0]["text"] == AWKWARD
    html = MarkdownIt("commonmark").enable("table").render(shown["markdown"])
    assert not re.search("someone|<script|<img|<a |<!--", re.sub("(?s)<code.*?</code>", "", html))


def test_output_goes_to_a_new_folder_or_to_any_terminal(project):
    write_run(project, "r.jsonl", [failing("é漢", "boom")])
    done = project.cli("report", "r.jsonl", "--output", "new folder/out.txt")
    assert (done.returncode, done.output) == (1, "")
    assert (project.root / "new folder/out.txt").read_text("utf-8") == project.cli("report", "r.jsonl").stdout
    narrow = {"PYTHONIOENCODING": "cp1252"}
    for output_format in ("text", "markdown"):
        assert "é漢" in project.cli("report", "r.jsonl", "--format", output_format, env=narrow).stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["absent.jsonl"], "absent.jsonl: No such file"),
        (["r.jsonl", "--compare", "pytest.ini"], "pytest.ini: not a results file"),
        (["r.jsonl", "--output", "./r.jsonl"], "would overwrite"),
        (["r.jsonl", "--output", "."], "cannot write the report"),
        (["r.jsonl", "--history", "."], "--format html"),
    ],
)
def test_bad_usage_names_the_cause_and_loses_nothing(project, arguments, said):
    before = write_run(project, "r.jsonl", [case("a")]).read_bytes()
    done = project.cli("report", *arguments)
    assert done.returncode == 2
    assert said in done.stderr
    assert (project.root / "r.jsonl").read_bytes() == before


def test_a_real_run_reads_alike_from_results_and_from_junit(project):
    project.write("test_it.py", "def test_good(): pass\ndef test_bad(): raise ValueError('no good')\n")
    project.pytest("--ed-results", "r.jsonl", "--junitxml", "r.xml")
    for name in ("r.jsonl", "r.xml"):
        document = report(project, name)
        assert document["statuses"] == {"failed": 1, "passed": 1}
        assert "no good" in document["failures"][0]["text"]


def test_text_needs_no_heavy_import(project):
    done = project.cli(
        "report", write_run(project, "r.jsonl", [case("a")]), env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "msgspec" in imported
    assert not imported & {"torch", "pytest", "duckdb"}


def found(op, check, kind, message, *samples, **fields):
    failures = [{"kind": kind, "message": message, "sample": sample} for sample in samples]
    return case(op, "failed", check=check, failures=failures, **fields)


def test_findings_of_many_ops_group_by_check_and_samples(project):
    vague = "inconclusive: no sample could be judged: {} outside the domain; the first was {}"
    cases = [
        *(found(f"mm{n}", "out", "wrong value", f"differ in {n} of 9", "overlap") for n in range(6)),
        found("pool", "out", "wrong value", "differ in 1 of 9", "step2"),
        *(found(f"kron{n}", "layout", "raised", f"size {n} does not fit", "padded") for n in range(3)),
        *(case(f"zeros{n}", "inconclusive", reason=vague.format(n, "x" * n)) for n in range(3)),
    ]
    path = write_run(project, "r.jsonl", cases)
    document = report(project, path)
    assert [len(group["cases"]) for group in document["failures"]] == [6, 3, 1]
    assert [g["text"] for g in document["unchecked"]] == [
        "no sample could be judged: some outside the domain"
    ]
    text = project.cli("report", path).stdout
    assert "6 cases, wrong value (cpu, float32; check: out; samples: overlap)" in text
    assert re.search(r"and 3 more cases, also of .*mm3, .*mm4, .*mm5\n", text)
    assert re.search(r"::pool +FAIL +wrong value \(out\)\n", text)


def test_a_young_backend_sees_its_wrong_answers_first_and_the_kernels_that_it_lacks_most(project):
    cases = [
        *(found(f"a{n}", "reference", "not implemented", f"no op{max(n, 30)}", None) for n in range(50)),
        *(found(f"z{n}", "reference", "wrong value", "differs", "base") for n in range(12)),
    ]
    text = project.cli("report", write_run(project, "r.jsonl", cases)).stdout
    assert "31 cases, not implemented" in text
    assert re.findall(r"::([az])\d+ +FAIL", text) == ["z"] * 12 + ["a"] * 28


@pytest.mark.parametrize("output_format", ["text", "markdown", "json", "html"])
def test_results_that_are_not_kept_are_not_named(project, output_format):
    path = write_run(project, "scratch.jsonl", [case("a")], end=False, platform="linux")
    show(Report([replace(load_results(path), source=UNKEPT)]), output_format, project.root / "out")
    shown = (project.root / "out").read_text("utf-8")
    assert f"{UNKEPT} has no end line" in shown
    assert not re.search(rf'scratch|{UNKEPT}[`:<]|"source": "', shown)
    assert "linux" in shown
