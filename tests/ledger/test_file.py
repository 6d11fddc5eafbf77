import os
from dataclasses import replace

import pytest

from everydevice.errors import UsageError
from everydevice.ledger.edits import Edit, draft_edits
from everydevice.ledger.file import load_ledger
from everydevice.ledger.rules import Rule

GOOD = 'version = 1\n\n[[known]]\ntests = ["a"]\nexpect = "fail"\nreason = "r"\n'
SECOND = GOOD + '\n[[known]]\ntests = ["b"]\nexpect = "fail"\n'
INLINE = 'version = 1\nknown = [{tests = "a", expect = "fail", reason = "r"}]\n'
NEW = Rule(tests=("t.py::new",), expect="skip", reason="new")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SECOND, ["entry 2 (line 8)", "`reason` is missing", 'reason = "']),
        (SECOND + 'reason = " "', ["entry 2", "`reason`", "empty"]),
        (SECOND + 'reson = "r"', ["entry 2", "Did you mean 'reason'"]),
        (SECOND + 'reason = "r"\ndevices = ["cdua"]', ["entry 2", "Did you mean 'cuda'", "backends = "]),
        (SECOND + 'reason = "r"\ndevices = []', ["entry 2", "match nothing"]),
        (SECOND + 'reason = "r"\ndtypes = ["flaot32"]', ["entry 2", "Did you mean 'float32'"]),
        (SECOND + 'reason = "r"\nchecks = ["layouts"]', ["entry 2", "Did you mean 'layout'"]),
        (SECOND + 'reason = "r"\nplatforms = ["linx"]', ["entry 2", "Did you mean 'linux'"]),
        (SECOND + 'reason = "r"\ntorch = "2.14"', ["entry 2", '"<2.14"']),
        (SECOND + 'reason = "r"\nmatch = "f(x"', ["entry 2", "backslash"]),
        (SECOND + 'reason = "r"\nmax_error = nan', ["entry 2", "1e-3"]),
        (SECOND + 'reason = "r"\nexpires = "01/02/2030"', ["entry 2", "year-month-day"]),
        (SECOND + 'reason = "r"\nraises = 3', ["entry 2", "in quotes"]),
        (SECOND + 'reason = "r\n', ["entry 2", "Line 11", "quotes"]),
        (SECOND + 'reason = "r"\nmatch = "\\d"', ["entry 2", "single quotes"]),
        (GOOD.replace('"a"', r'"tests\test_a.py::test"'), ["entry 1", "backslash", "Write / in paths"]),
        (GOOD.replace('"a"', r'"tests\fft*"'), ["entry 1", "backslash"]),
        (GOOD.replace('"r"', '"größe"').encode("cp1252"), ["line 6", "Save it as UTF-8"]),
        (SECOND + "<<<<<<< HEAD\n", ["Finish the merge"]),
        (GOOD.replace('"fail"', '"xfail"'), ["entry 1", "Did you mean 'fail'"]),
        (GOOD.replace("[[known]]", "[known]"), ["double brackets"]),
        (GOOD.replace("[[known]]", "[[knwon]]"), ["Did you mean 'known'"]),
        ("version = 2\nnovelty = 1", ["version 2 is newer", "Upgrade"]),
        ('version = "1"', ["version = 1"]),
        ('backends = "npu"', ['["npu"]']),
        (GOOD.encode("utf-16"), ["Save it as UTF-8"]),
    ],
)
def test_a_bad_ledger_is_explained_and_left_alone(desk, text, words):
    data = text if isinstance(text, bytes) else text.encode()
    desk.path.write_bytes(data)
    results = desk.results(desk.case("t.py::test", desk.missing()))
    for command in ("accept", "audit"):
        done = desk.cli(command, results)
        assert done.exit_code == 2
        assert [word for word in ("known-failures.toml", *words) if word not in done.output] == []
    assert desk.path.read_bytes() == data


def test_a_file_saved_on_windows_stays_one(desk):
    before = ("\N{BYTE ORDER MARK}# größe\n" + GOOD).replace("\n", "\r\n").encode()
    desk.path.write_bytes(before)
    desk.cli("accept", desk.results(*(desk.case(f"t.py::test_{n}", desk.missing()) for n in "ab")))
    after = desk.path.read_bytes()
    assert after.startswith(before)
    assert after.count(b"\n") == after.count(b"\r\n")
    assert desk.expects("t.py::test_b") == {"fail"}


COMMENTED = """\
# Our ledger.
version = 1

# ---- FFT ----

# About a.
[[known]]
tests = ["a"]
expect = "fail"
reason = "r"

# About b.
[[known]]
tests = [
  "b1",  # first
  # Above the second.
  "b2",
  "b3",  # third
]
dtypes = ['half', 'int8']  # as typed
expect = 'fail'
reason = "r"
# The end.
"""


def test_comments_and_spelling_survive_edits(desk):
    desk.ledger(COMMENTED)
    ledger = load_ledger(desk.path)
    first, second = ledger.rules
    draft_edits(ledger, [Edit(first, ()), Edit(second, (replace(second, tests=("b2", "b3")),))]).save()
    gone = '# About a.\n[[known]]\ntests = ["a"]\nexpect = "fail"\nreason = "r"\n\n'
    assert desk.path.read_text() == COMMENTED.replace(gone, "").replace('  "b1",  # first\n', "")


def test_narrowing_loses_no_comment_of_what_stays(desk):
    desk.ledger(COMMENTED.replace("['half', 'int8']", "[\n  'Half',  # rounds\n  'integral',\n]"))
    ledger = load_ledger(desk.path)
    old = ledger.rules[1]
    new = replace(old, tests=("b1",), dtypes=("float16", "int8")), replace(old, tests=("b2", "b3"))
    draft_edits(ledger, [Edit(old, new)]).save()
    assert [(rule.tests, set(rule.dtypes)) for rule in load_ledger(desk.path).rules[1:]] == [
        (rule.tests, set(rule.dtypes)) for rule in new
    ]
    text = " ".join(desk.path.read_text().split())
    for kept in ("'Half', # rounds", '"b1", # first', '# Above the second. "b2",', '"b3", # third'):
        assert text.count(kept) == 1


def test_letter_case_and_stray_spaces_change_nothing(desk):
    desk.ledger('backends = ["NPU "]\n')
    desk.entry(tests=[" .\\tests\\t.py::a "], devices=["Npu "], dtypes="Torch.Half", hardware="a2 ")
    machine = {"hardware": (("npu", "Atlas A2"),)}
    assert desk.expects("tests/t.py::a[npu-float16]", **machine) == {"fail"}
    assert load_ledger(desk.path).undeclared_devices() == []


@pytest.mark.parametrize(
    "text",
    ["", "# only a comment", "version = 1", "version = 1\nknown = []\n", GOOD.rstrip(), COMMENTED, INLINE],
)
def test_any_valid_ledger_can_be_added_to_and_emptied(desk, text):
    desk.path.write_text(text)
    ledger = load_ledger(desk.path)
    draft_edits(ledger, [Edit(None, (replace(NEW, devices=("npu",)),))]).save()
    added = load_ledger(desk.path)
    assert added.rules == (*ledger.rules, replace(NEW, devices=("npu",)))
    assert added.backends == ("npu",)
    draft_edits(added, [Edit(rule, ()) for rule in added.rules]).save()
    assert load_ledger(desk.path).rules == ()
    after = desk.path.read_text()
    assert "version = 1" in after
    assert all(word in after for word in ("only a comment", "Our ledger", "FFT", "The end") if word in text)


def test_a_change_made_meanwhile_is_not_overwritten(desk):
    desk.ledger(GOOD)
    draft = draft_edits(load_ledger(desk.path), [Edit(None, (NEW,))])
    desk.ledger(COMMENTED)
    with pytest.raises(UsageError, match="changed while"):
        draft.save()
    assert desk.path.read_text() == COMMENTED


def test_a_failed_write_leaves_the_old_file_and_no_other(desk, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    desk.ledger(GOOD)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(UsageError, match="No space left"):
        draft_edits(load_ledger(desk.path), [Edit(None, (NEW,))]).save()
    assert desk.path.read_text() == GOOD
    assert {path.name for path in desk.root.iterdir()} == {"pytest.ini", "known-failures.toml"}


def test_a_link_and_its_mode_are_kept(desk):
    real = desk.root / "real.toml"
    real.write_text(GOOD)
    real.chmod(0o640)
    desk.path.symlink_to(real)
    draft_edits(load_ledger(desk.path), [Edit(None, (NEW,))]).save()
    assert desk.path.is_symlink()
    assert (len(desk.entries), real.stat().st_mode & 0o777) == (2, 0o640)
