import json
import shutil
import subprocess
import sys

import duckdb
import pytest
from trunk_support import failed, flaked, junit, name, passed

KILLED = """
import os, sys
from everydevice.cli import main
os.fsync = lambda descriptor: os._exit(9)
main(sys.argv[1:])
"""


def rows(trunk, columns="id"):
    paths = [str(path) for path in (trunk.root / "history").rglob("*.parquet")]
    return sorted(duckdb.execute(f"SELECT {columns} FROM read_parquet(?)", [paths]).fetchall())


def test_a_run_is_one_parquet_file_that_anyone_can_query(trunk):
    [commit] = trunk.commits(1)
    trunk.record(commit, passed("a", 3), flaked("b", device="cpu"), failed("c", times=2, detail="SECRET"))
    assert rows(trunk, '"commit", job, id, device, outcome, passes, fails') == [
        (commit, "cpu", name("a"), None, "passed", 3, 0),
        (commit, "cpu", name("b"), "cpu", "flaky", 1, 1),
        (commit, "cpu", name("c"), None, "failed", 0, 2),
    ]
    assert "SECRET" not in str(rows(trunk, "id, failures"))


def test_recording_again_adds_nothing(trunk):
    first, second = trunk.commits(2)
    xml = trunk.write("runs/a.xml", junit(a=None))
    shutil.copy(xml, copy := trunk.root / "runs/copy.xml")
    attempts = [
        (xml, first, "cpu"),
        (copy, first[:8].upper(), "cpu"),
        (xml, second, "cpu"),
        (xml, "main", "CPU"),
    ]
    added = [trunk.json("record", f, "--commit", c, "--job", j)["runs"][0]["added"] for f, c, j in attempts]
    assert added == [True, False, True, True]
    assert len(rows(trunk)) == 3


def test_concurrent_writers_lose_nothing_and_a_killed_one_leaves_no_run(trunk):
    [commit] = trunk.commits(1)
    files = [trunk.results(passed(test), commit=commit) for test in "abc"]
    killed = subprocess.run([sys.executable, "-c", KILLED, "record", files[0]], cwd=trunk.root)
    assert killed.returncode == 9
    assert trunk.classes(commit, failed("a")) == {"a": "unclassified"}

    command = [sys.executable, "-m", "everydevice", "record", files[0]]
    writers = [
        subprocess.Popen([*command, file], cwd=trunk.root, stdout=subprocess.DEVNULL) for file in files
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert rows(trunk) == [(name(test),) for test in "abc"]


def test_folders_merge_by_union_whatever_they_are_called(trunk):
    [commit] = trunk.commits(1)
    shared = trunk.results(passed("a"), commit=commit)
    merged = trunk.root / "runs" / "it's [all]*"
    trunk.cli("record", shared, "--history", merged / "job=1")
    trunk.cli("record", shared, trunk.results(failed("a"), commit=commit), "--history", merged / "job=2")
    [test] = trunk.json("flaky", "--history", merged)["tests"]
    assert (test["fails"], test["attempts"]) == (1, 2)


def test_a_bad_file_is_named_and_nothing_is_recorded(trunk):
    [commit] = trunk.commits(1)
    good, xml = trunk.results(passed("a"), commit=commit), trunk.write("runs/ok.xml", junit(a=None))
    for path, options, cause in (
        (trunk.write("runs/empty.xml", ""), [], "empty"),
        (trunk.write("runs/cut.xml", junit(a=None)[:-20]), [], "cut short"),
        (trunk.write("runs/notes.txt", "hello"), [], "not a results file"),
        (trunk.write("runs/none.xml", "<testsuites/>"), ["--job", "cpu"], "no test case"),
        (trunk.results(passed("a" * 1_000_000)), [], "longer than the limit"),
        (trunk.root / "absent.xml", [], "No such file"),
        (xml, ["--commit", commit], "--job"),
        (xml, ["--job", "cpu"], "--commit"),
    ):
        done = trunk.cli("record", good, path, *options)
        assert (done.exit_code, path.name in done.output, cause in done.output) == (2, True, True), (
            done.output
        )
    assert trunk.cli("record", good, "--commit", "../up").exit_code == 2
    assert not (trunk.root / "history").exists()


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"everydevice": json.dumps({"version": 2})}, "history version 2 is newer"),
        ({"other": "x"}, "everydevice did not write"),
    ],
)
def test_newer_and_foreign_files_in_the_history_are_refused(trunk, metadata, cause):
    [commit] = trunk.commits(1)
    trunk.record(commit, passed("a"))
    [path] = (trunk.root / "history").iterdir()
    duckdb.execute(f"COPY (SELECT 1) TO '{path}' (FORMAT parquet, KV_METADATA {metadata})")
    for command in (
        ["verdict", trunk.results(passed("a"))],
        ["flaky"],
        ["culprit", "a"],
        ["prune", "--keep=1"],
    ):
        done = trunk.cli(*command)
        assert (done.exit_code, path.name in done.output, cause in done.output) == (2, True, True)
    path.rename(path.with_name("sales.parquet"))
    assert "sales.parquet: not named as" in trunk.cli("prune", "--keep=1").output


def test_pruning_keeps_the_latest_commits_of_each_job(trunk):
    commits = trunk.commits(4)
    trunk.record(commits[0], passed("a"), job="nightly")
    trunk.record_all([(commit, passed(test)) for commit in commits for test in "ab"])
    note = trunk.write("history/README", "mine")
    assert trunk.cli("prune").exit_code == 2
    assert trunk.json("prune", "--keep=1", "--days=1")["kept"] == 9
    assert trunk.json("prune", "--keep=1", "--dry-run")["kept"] == 3
    assert trunk.json("prune", "--keep=2")["kept"] == 5
    assert set(rows(trunk, 'job, "commit"')) == {
        ("nightly", commits[0]),
        ("cpu", commits[2]),
        ("cpu", commits[3]),
    }
    assert note.exists()
