"""What a reader should make of a case: its outcome, read with what was expected of it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

from everydevice.model.cases import Case, Outcome

Tone = Literal["bad", "doubt", "known", "good", "quiet"]


class Status(NamedTuple):
    rank: int  # the worst is 0, so `min` gives the worst of several
    name: str
    label: str  # follows a count
    word: str  # in a text grid
    glyph: str  # in the page's grid
    tone: Tone


STATUSES = (
    CRASHED := Status(0, "crashed", "crashed", "CRASH", "C", "bad"),
    TIMEOUT := Status(1, "timeout", "timed out", "TIME", "T", "bad"),
    ERROR := Status(2, "error", "in error", "ERROR", "E", "bad"),
    FAILED := Status(3, "failed", "failed", "FAIL", "\N{MULTIPLICATION X}", "bad"),
    FLAKY := Status(4, "flaky", "flaky", "FLAKY", "~", "bad"),
    NOT_RUN := Status(5, "not_run", "not run", "UNRUN", "N", "bad"),
    STALE := Status(6, "stale", "passed but expected to fail", "STALE", "S", "bad"),
    INCONCLUSIVE := Status(7, "inconclusive", "inconclusive", "?", "?", "doubt"),
    KNOWN := Status(8, "known", "known to fail", "known", "K", "known"),
    PARTIAL := Status(9, "partial", "passed, with notes or skips", "ok*", "\N{CHECK MARK}*", "good"),
    PASSED := Status(10, "passed", "passed", "ok", "\N{CHECK MARK}", "good"),
    SKIPPED := Status(11, "skipped", "skipped", "skip", "\N{EN DASH}", "quiet"),
)
_BY_NAME: Mapping[str, Status] = MappingProxyType({status.name: status for status in STATUSES})


def status_of(case: Case) -> Status:
    return status_from(case.outcome, red=case.red)


def status_from(outcome: Outcome, *, red: bool) -> Status:
    """Never `PARTIAL`, which describes a cell. The tone is "bad" exactly when the case is red."""
    status = _BY_NAME[outcome]
    if red:
        return STALE if status is PASSED else status
    return KNOWN if status.tone == "bad" else status


def notes_of(case: Case) -> tuple[str, ...]:
    if case.expected == "skip" and case.outcome is Outcome.PASSED:
        return (*case.notes, "Passed, though it is listed to be skipped.")
    return case.notes


def merged(first: Status, second: Status) -> Status:
    """The status of a cell that holds both. A skip beside a pass is neither."""
    worst = min(first, second)
    return PARTIAL if worst is PASSED and first is not second else worst
