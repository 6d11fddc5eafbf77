import tomllib

import pytest
from trunk_support import Trunk, failed, flaked, name, passed

from everydevice.ledger.file import load_ledger
from everydevice.model.cases import Failure, Kind


def entries(trunk):
    return tomllib.loads((trunk.root / "known-failures.toml").read_text()).get("known", [])


def states(listing):
    return {test["id"].rpartition("::")[2]: test["state"] for test in listing["tests"]}


def test_tests_are_listed_by_rate_with_an_interval(trunk):
    first, second, third = trunk.commits(3)
    trunk.record(first, flaked("rare"), flaked("often"), failed("always"), failed("mended"), passed("fine"))
    trunk.record(first, passed("always"), job="another")
    trunk.record(second, passed("rare", 7), flaked("often"), failed("always"), passed("mended"))
    trunk.record(third, passed("rare"), passed("often"), failed("always"))
    listing = trunk.json("flaky")
    assert [(t["id"], t["rate"], t["state"]) for t in listing["tests"]] == [
        (name("often"), 0.4, "quarantine"),
        (name("rare"), 0.1, "watch"),
    ]
    assert listing["tests"][1]["interval"] == pytest.approx([0.0179, 0.4042], abs=1e-4)
    assert listing["exit"] == 1
    assert "10.0% (95% interval 1.8% to 40.4%)" in trunk.cli("flaky").output
    assert not (trunk.root / "known-failures.toml").exists()


def test_quarantine_is_per_device_and_spares_what_always_fails(trunk):
    trunk.write(
        "known-failures.toml", f'# Ours\n[[known]]\ntests = ["{name("x")}"]\nexpect = "fail"\nreason = "r"\n'
    )
    *early, last = trunk.commits(3)
    cases = (
        flaked("a[cuda]", device="cuda"),
        passed("a[cpu]", device="cpu"),
        flaked("now_broken"),
        flaked("x"),
    )
    trunk.record_all([*((commit, *cases) for commit in early), (last, failed("now_broken", times=3))])
    listing = trunk.json("flaky", "--apply")
    assert states(listing) == {"a[cuda]": "quarantine", "now_broken": "broken", "x": "expected"}
    _, entry = entries(trunk)
    pinned = {"tests": [name("a[cuda]")], "devices": ["cuda"], "expect": "flaky", "raises": "RuntimeError"}
    assert entry.items() >= pinned.items()
    before = (trunk.root / "known-failures.toml").read_text()
    assert "# Ours" in before
    assert states(trunk.json("flaky", "--apply"))["a[cuda]"] == "quarantined"
    assert (trunk.root / "known-failures.toml").read_text() == before


def test_release_follows_enough_clean_runs_in_the_job_that_flaked(trunk):
    commits = trunk.commits(5)
    trunk.record_all([(commit, flaked("a"), flaked("b"), flaked("c")) for commit in commits[:2]])
    trunk.cli("flaky", "--apply")
    trunk.record(commits[2], passed("a", 149), passed("b", 100), passed("c"))
    trunk.record(commits[2], passed("a", 500), passed("b", 500), job="another")
    assert trunk.json("flaky", "--apply")["released"] == []
    trunk.record(commits[3], passed("a"), flaked("b"), failed("c", times=10, known=True, expected="flaky"))
    trunk.record(commits[4], passed("b", 100))
    released = trunk.json("flaky", "--apply")["released"]
    assert {release["test"]: release["why"] for release in released} == {
        name("a"): "clean",
        name("c"): "broken",
    }
    assert [entry["tests"] for entry in entries(trunk)] == [[name("b")]]
    assert trunk.json("flaky")["exit"] == 0  # what was released does not come back


def test_a_hand_written_entry_is_released_only_on_evidence_from_its_own_machines(trunk):
    entry = '[[known]]\ntests = ["{}"]\nexpect = "flaky"\nreason = "r"\n'
    ledger = (
        entry.format("*::a*") + entry.format("*::b*") + entry.format("*::c") + 'platforms = ["windows"]\n'
    )
    trunk.write("known-failures.toml", ledger + entry.format("*::never_run"))
    trunk.record(
        *trunk.commits(1), passed("a1", 5), passed("a2", 5), passed("b1", 5), passed("b2"), passed("c", 5)
    )
    trunk.cli("flaky", "--apply", "--clean-runs=5")
    assert [entry["tests"] for entry in entries(trunk)] == [["*::b*"], ["*::c"], ["*::never_run"]]


def test_a_quarantine_excuses_that_error_alone(project):
    trunk = Trunk(project.root)
    source = """
        import itertools, os
        calls = itertools.count()

        def test_it():
            if next(calls) % 2 == 0:
                raise ConnectionError(os.environ.get("ERROR", f"port {os.getpid()} is busy"))
    """
    project.write("test_it.py", source)
    trunk.commit()
    assert project.pytest("--ed-repeat=4", "--ed-results=runs/a.jsonl").returncode == 1
    trunk.cli("record", "runs/a.jsonl")
    assert trunk.cli("flaky", "--apply").exit_code == 0
    assert project.pytest().returncode == 0
    assert project.pytest(env={"ERROR": "refused"}).returncode == 1


def test_a_bare_assertion_is_quarantined_as_the_ledger_will_see_it(trunk):
    bare = Failure(Kind.WRONG_VALUE, "assert False", "AssertionError")
    detail = ">       assert ready\nE       assert False"
    trunk.record_all([(commit, flaked("a", bare, detail=detail)) for commit in trunk.commits(2)])
    assert trunk.cli("flaky", "--apply").exit_code == 0
    [rule] = load_ledger(trunk.root / "known-failures.toml").rules
    assert rule.covers(bare)
    assert trunk.cli("flaky").exit_code == 0
