"""What history keeps of a run and of each of its cases."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from everydevice.model.cases import FAILING, Case, Failure, Kind, Outcome, Run
from everydevice.model.signatures import FailureSet

HISTORY_VERSION = 1
UNEXPECTED_PASS = Failure(Kind.MISSING_ERROR, "it passed, but a ledger entry or a mark expects it to fail")

_KINDS = {Outcome.CRASHED: Kind.CRASH, Outcome.TIMEOUT: Kind.TIMEOUT}


class TestKey(NamedTuple):
    id: str
    device: str | None


class Header(Struct, frozen=True, kw_only=True):
    """A run as a whole, kept in its file's metadata."""

    version: int = HISTORY_VERSION
    commit: str
    job: str
    recorded: str  # ISO 8601, in UTC
    complete: bool
    counts: dict[Outcome, int]
    red: int
    problems: tuple[str, ...] = ()
    run: Run

    @property
    def time(self) -> str:
        return self.run.started or self.recorded


class StoredRun(NamedTuple):
    path: str
    header: Header


class Result(Struct, frozen=True, dict=True):
    """One test in one run."""

    outcome: Outcome
    passes: int = 0  # attempts
    fails: int = 0
    failures: tuple[Failure, ...] = ()
    red: bool = False

    @property
    def ran(self) -> bool:
        return self.passes + self.fails > 0

    @cached_property
    def failure_set(self) -> FailureSet:
        return FailureSet(self.failures)


def result_of(case: Case) -> Result:
    outcomes = [attempt.outcome for attempt in case.attempts]
    passes, fails = outcomes.count(Outcome.PASSED), sum(outcome in FAILING for outcome in outcomes)
    if case.outcome in FAILING:
        unexplained = Failure(case.kind or _KINDS.get(case.outcome, Kind.RAISED), case.detail[-2000:])
        passes = max(passes, case.outcome is Outcome.FLAKY)
        return Result(case.outcome, passes, max(fails, 1), case.failures or (unexplained,), case.red)
    if case.outcome is not Outcome.PASSED:
        return Result(case.outcome, red=case.red)
    if case.red:
        return Result(case.outcome, 0, 1, (UNEXPECTED_PASS,), red=True)
    return Result(case.outcome, max(passes, 1))


def distinct_failures(results: Iterable[Result]) -> tuple[Failure, ...]:
    return tuple(dict.fromkeys(failure for result in results for failure in result.failures))
