"""Cases that have one thing to say: a cause of failure, a reason or a note."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from everydevice.model.cases import Failure, Kind
from everydevice.model.signatures import cause
from everydevice.report.grid import Entry
from everydevice.report.status import FAILED, FLAKY, KNOWN, NOT_RUN, PARTIAL, PASSED, STALE, Status, notes_of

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


@dataclass(frozen=True)
class Group:
    section: str  # a key of SECTIONS
    status: Status
    label: str  # such as "wrong value" or "skipped"
    text: str  # the first member's message, or the reason or note that all share
    issue: str | None
    members: dict[int, str]  # positions among the report's entries, each with its own wording of the text


class _Heading(NamedTuple):
    section: str
    label: str
    text: str
    issue: str | None = None
    cause: Hashable = None  # where set, it groups in place of the text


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
                groups[key] = Group(heading.section, status, heading.label, heading.text, heading.issue, {})
            groups[key].members.setdefault(position, heading.text)
    return sorted(groups.values(), key=_urgency)


def label_of(failure: Failure) -> str:
    """A failure's kind, with the exception or signal where that says more."""
    telling = failure.raises and failure.raises not in ("AssertionError", "CaseFailure")
    return f"{failure.kind}: {failure.raises}" if telling else str(failure.kind)


def _urgency(group: Group) -> tuple[int, bool, int]:
    # A young backend lacks hundreds of kernels, and they must not bury its wrong answers.
    merely_missing = group.label.startswith((Kind.NOT_IMPLEMENTED, Kind.REFERENCE_FAILS))
    return group.status.rank, merely_missing, -len(group.members)


def _headings(entry: Entry) -> Iterator[_Heading]:
    case, status = entry.case, entry.status
    reason = case.reason or "No reason given"
    if status is STALE:
        yield _Heading("stale", f"listed as {case.expected}", reason, case.issue)
    elif status is KNOWN:
        yield _Heading("known", str(case.outcome), reason, case.issue)
    elif status.tone == "bad" and status is not NOT_RUN:
        for failure in case.failures:
            # A check words its findings alike for every subject, so there the words show no shared cause.
            subject = entry.row if case.check and failure.kind not in _SPOKEN_BY_THE_SUBJECT else None
            key = (status.rank, subject, cause(failure))
            yield _Heading("failures", _with_outcome(status, failure), failure.message, cause=key)
        if not case.failures:
            last_line = case.detail.strip().rpartition("\n")[2]
            yield _Heading("failures", status.name, last_line)
    elif status is not PASSED:
        yield _Heading("unchecked", status.label, case.reason or "", case.issue)
    for note in notes_of(case):
        yield _Heading("notes", "", note)


def _with_outcome(status: Status, failure: Failure) -> str:
    implied = status is FAILED or (failure.kind in (Kind.CRASH, Kind.TIMEOUT) and status is not FLAKY)
    return label_of(failure) if implied else f"{status.name}, {label_of(failure)}"
