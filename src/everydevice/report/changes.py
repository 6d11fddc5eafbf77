"""What differs between an earlier run and this one."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from everydevice.model.cases import FAILING, Case, Results
from everydevice.model.signatures import seen_among
from everydevice.report.grid import Entry
from everydevice.report.status import INCONCLUSIVE, KNOWN, NOT_RUN, PASSED, SKIPPED, STALE, Status, status_of

TITLES = MappingProxyType(
    {
        "broken": "Newly failing",
        "different": "Failing in another way",
        "unchecked": "No longer checked",
        "removed": "Gone from this run",
        "excused": "Newly known to fail",
        "fixed": "Fixed",
        "added": "Added",
        "other": "Changed otherwise",
    }
)
_UNJUDGED = (SKIPPED, INCONCLUSIVE, NOT_RUN)


class Change(NamedTuple):
    kind: str  # a key of TITLES
    id: str
    job: str | None
    before: Status | None
    after: Status | None
    position: int | None  # among the report's entries


@dataclass(frozen=True)
class Comparison:
    sources: list[str]
    problems: list[str]  # of the earlier run
    changes: list[Change]  # in the order of TITLES
    unchanged: int


def compare(
    earlier: Sequence[Results], current: Sequence[Results], entries: Sequence[Entry], problems: list[str]
) -> Comparison:
    """Cases pair by id, and by job too where either run has several."""
    by_job = any(len({results.run.job for results in side}) > 1 for side in (earlier, current))
    old: dict[tuple[str | None, str], Case] = {}
    for results in earlier:
        for case in results.cases:
            key = (results.run.job if by_job else None, case.id)
            if key not in old or status_of(case) < status_of(old[key]):
                old[key] = case

    changes = []
    paired = set()
    for position, (case, status, _, run) in enumerate(entries):
        job = current[run].run.job if by_job else None
        paired.add((job, case.id))
        was = old.get((job, case.id))
        before = status_of(was) if was else None
        if kind := _kind(was, before, case, status):
            changes.append(Change(kind, case.id, job, before, status, position))
    unchanged = len(entries) - len(changes)
    for (job, node_id), was in old.items():
        if (job, node_id) not in paired:
            changes.append(Change("removed", node_id, job, status_of(was), None, None))
    order = list(TITLES)
    changes.sort(key=lambda change: order.index(change.kind))
    return Comparison([results.source for results in earlier], problems, changes, unchanged)


def _kind(was: Case | None, before: Status | None, case: Case, after: Status) -> str | None:
    failing = case.outcome in FAILING
    if failing and after is not KNOWN and not (was and was.outcome in FAILING):
        return "broken"
    if after is KNOWN and before is not KNOWN:
        return "excused"
    if was is None:
        return "added"
    if failing and (was.outcome is not case.outcome or _fails_anew(was, case)):
        return "different"
    if before is after:
        return None
    if after in _UNJUDGED and before not in _UNJUDGED:
        return "unchecked"
    return "fixed" if was.outcome in FAILING and after in (PASSED, STALE) else "other"


def _fails_anew(was: Case, case: Case) -> bool:
    return not all(failure in was.failures or seen_among(failure, was.failures) for failure in case.failures)
