"""What results say of each entry, case by case. Both accept and audit start from this."""

from collections.abc import Sequence
from enum import Enum, auto

from everydevice.ledger.file import Ledger
from everydevice.ledger.observations import Evidence, Observation
from everydevice.ledger.rules import Rule, check_agreement
from everydevice.model.cases import Case, Outcome

CLEAN_RUNS = 150  # passes, with no failure, after which a case is no longer flaky


class Standing(Enum):
    NEEDED = auto()  # it covers a failure of the case
    PASSED = auto()  # what it expects to fail ran, and did not
    CHANGED = auto()  # the case fails, in a way that no entry covers
    UNKNOWN = auto()  # no evidence either way
    MOOT = auto()  # the case has none of its samples


Standings = dict[int, dict[Observation, Standing]]  # by the entry's number


def applying_rules(ledger: Ledger, evidence: Evidence) -> dict[Observation, list[Rule]]:
    ledger.check_devices(evidence.devices)
    applying = {seen: ledger.applying(seen.key, seen.machine) for seen in evidence.observations}
    for seen, rules in applying.items():
        if len(rules) > 1:
            check_agreement(rules, seen.key)
    return applying


def standings_of(applying: dict[Observation, list[Rule]], clean_runs: int) -> Standings:
    standings: Standings = {}
    for seen, rules in applying.items():
        for rule in rules:
            standings.setdefault(rule.number, {})[seen] = _standing(rule, rules, seen, clean_runs)
    return standings


def is_known(rules: Sequence[Rule], seen: Observation) -> bool:
    """Whether these rules make a case that failed green."""
    able = [rule for rule in rules if not seen.flaky or rule.expect in ("flaky", "skip")]
    return all(any(r.covers(failure, in_setup=seen.in_setup) for r in able) for failure in seen.failures)


def attempts_of(cases: Sequence[Case]) -> int:
    return sum(len(case.attempts) or 1 for case in cases)


def _standing(rule: Rule, rules: Sequence[Rule], seen: Observation, clean_runs: int) -> Standing:
    if any(rule.covers(failure, in_setup=seen.in_setup) for failure in seen.failures):
        return Standing.NEEDED
    if seen.failed and not is_known(rules, seen):
        return Standing.CHANGED
    # Samples may pass in a case whose other samples fail, unless one of those cut it short.
    cases = seen.failed or seen.passes
    cut_short = any(case.outcome is not Outcome.FAILED for case in seen.failed)
    if not cases or seen.one_sample or cut_short:
        return Standing.UNKNOWN
    tried_skips = any(case.expected == "skip" for case in cases)
    if rule.samples and not tried_skips and _skips_samples_of(rules, rule):
        return Standing.UNKNOWN
    if rule.samples and not rule.checks:
        if seen.failed:
            return Standing.UNKNOWN
        if all(case.expected != rule.expect for case in cases):  # the run says if it had such a sample
            return Standing.UNKNOWN if rule.expect == "skip" else Standing.MOOT
    if rule.expect == "flaky" and attempts_of(cases) < clean_runs:
        return Standing.UNKNOWN
    return Standing.PASSED


def _skips_samples_of(rules: Sequence[Rule], rule: Rule) -> bool:
    skips = (other for other in rules if other.expect == "skip" and not other.expired)
    return any(not set(other.samples).isdisjoint(rule.samples) for other in skips)
