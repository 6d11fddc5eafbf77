"""Cases that have one thing to say: a cause of failure, a reason or a note."""

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from everydevice.model.cases import Failure, Kind
from everydevice.model.signatures import cause
from everydevice.report.grid import MERELY_MISSING, Entry
from everydevice.report.status import (
    FAILED,
    FLAKY,
    INCONCLUSIVE,
    KNOWN,
    NOT_RUN,
    PARTIAL,
    PASSED,
    STALE,
    Status,
    notes_of,
)

SECTIONS = MappingProxyType(
    {
        "failures": "Failures, by cause",
        "stale": "Passed, but expected to fail",
        "known": "Known failures",
        "unchecked": "Not checked",
        "notes": "Notes",
    }
)
_SPOKEN_BY_THE_SUBJECT = (Kind.RAISED, Kind.NOT_IMPLEMENTED, Kind.REFERENCE_FAILS)
_OF_THE_ARITHMETIC = ("reference", "gradient")


@dataclass(frozen=True)
class Group:
    section: str  # a key of SECTIONS
    status: Status
    label: str  # such as "wrong value" or "skipped"
    text: str  # the first member's message, or the reason or note that all share
    issue: str | None
    members: dict[int, str]  # positions among the report's entries, each with its own wording of the text
    samples: dict[str | None, None]  # the kinds that fail so

    @property
    def merely_missing(self) -> bool:
        return self.label.startswith(MERELY_MISSING)


class _Heading(NamedTuple):
    section: str
    label: str
    text: str
    issue: str | None = None
    cause: Hashable = None  # where set, it groups in place of the text
    sample: str | None = None


def groups_of(entries: Sequence[Entry]) -> list[Group]:
    """The gravest first, then the largest. A case that failed in several ways is in the group of each."""
    groups: dict[Hashable, Group] = {}
    for position, entry in enumerate(entries):
        if entry.status is PASSED and not entry.case.notes and not entry.case.expected:
            continue
        for heading in _headings(entry):
            key = heading.cause or heading
            if key not in groups:
                status = PARTIAL if heading.section == "notes" else entry.status
                groups[key] = Group(
                    heading.section, status, heading.label, heading.text, heading.issue, {}, {}
                )
            groups[key].members.setdefault(position, heading.text)
            groups[key].samples[heading.sample] = None
    return sorted(groups.values(), key=_urgency)


def label_of(failure: Failure) -> str:
    """A failure's kind, with the exception or signal where that says more."""
    telling = failure.raises and failure.raises not in ("AssertionError", "CaseFailure")
    return f"{failure.kind}: {failure.raises}" if telling else str(failure.kind)


def _urgency(group: Group) -> tuple[int, bool, int]:
    # A young backend lacks hundreds of kernels, and they must not bury its wrong answers.
    return group.status.rank, group.merely_missing, -len(group.members)


def _headings(entry: Entry) -> Iterator[_Heading]:
    case, status = entry.case, entry.status
    reason = case.reason or "No reason given"
    if status is STALE:
        yield _Heading("stale", f"listed as {case.expected}", reason, case.issue)
    elif status is KNOWN:
        yield _Heading("known", str(case.outcome), reason, case.issue)
    elif status.tone == "bad" and status is not NOT_RUN:
        for failure in case.failures:
            key = status.rank, _cause_in_suite(entry, failure) if case.check else cause(failure)
            yield _Heading(
                "failures", _with_outcome(status, failure), failure.message, None, key, failure.sample
            )
        if not case.failures:
            last_line = case.detail.strip().rpartition("\n")[2]
            yield _Heading("failures", status.name, last_line)
    elif status is INCONCLUSIVE:
        yield _Heading("unchecked", status.label, _without_counts(case.reason or ""))
    elif status is not PASSED:
        yield _Heading("unchecked", status.label, case.reason or "", case.issue)
    for note in notes_of(case):
        yield _Heading("notes", "", note)


def _cause_in_suite(entry: Entry, failure: Failure) -> Hashable:
    """A check words its findings alike for every op, so what they share shows in the check and samples."""
    case = entry.case
    if failure.kind in _SPOKEN_BY_THE_SUBJECT:
        kind, raises, text = cause(failure)
        return kind, raises, re.sub(r"\b\d+\b", "", text)  # the samples' sizes
    if case.check in _OF_THE_ARITHMETIC:
        return failure.kind, entry.row
    return failure.kind, case.check, frozenset(f.sample for f in case.failures if f.kind is failure.kind)


def _without_counts(reason: str) -> str:
    """Why a case is inconclusive, in words that others share. The case itself keeps the rest."""
    shared = reason.removeprefix("inconclusive: ").partition("; the first was")[0]
    return re.sub(r"(?<=[:,] )\d+ ", "some ", shared)


def _with_outcome(status: Status, failure: Failure) -> str:
    implied = status is FAILED or (failure.kind in (Kind.CRASH, Kind.TIMEOUT) and status is not FLAKY)
    return label_of(failure) if implied else f"{status.name}, {label_of(failure)}"
