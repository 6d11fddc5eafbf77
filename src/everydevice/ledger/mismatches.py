"""Few entries for a suite's wrong values, which hold under another seed and still excuse no garbage.

One bug shows in many samples, gradients and dtypes, at sizes that the seed decides. An entry for each
would be unreadable, and so tight that other random values would turn it red.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from everydevice.ledger.observations import Observation
from everydevice.ledger.pins import HEADROOM, Pin, rounded_up
from everydevice.ledger.rules import HUGE

# Sizes are relative to the largest expected value, so all zeros have size 1.
_GROSS = 0.1
_GARBAGE = 0.5
_BETTER_THAN_ZEROS = 0.9
_WILD = 1e4  # from here it is chance whether a result is finite
_SPREAD = 100  # of the small errors in one entry
_WOBBLE = 3  # of one error, from seed to seed

_SWEEP_VALUES = ("reference", "gradient")  # near the threshold, the seed picks the samples that fail
_SHAPES = frozenset({"size", "empty"})  # but not whether these do
_READ_LEFTOVERS = ("memory", "repeat")  # a gross error is whatever was in memory


class Mismatch(NamedTuple):
    seen: Observation
    subject: str  # such as `grad of x`
    sample: str
    size: float
    pin: Pin  # its `match` is what follows the subject


class Pooled(NamedTuple):
    seen: Observation
    pin: Pin
    samples: tuple[str, ...]


class _Reach(NamedTuple):
    """An entry covers every combination of these."""

    cases: frozenset[Observation]
    subjects: frozenset[str]
    samples: frozenset[str]

    def holds(self, found: Mismatch) -> bool:
        return found.seen in self.cases and found.subject in self.subjects and found.sample in self.samples


def mismatch(seen: Observation, sample: str, size: float, pin: Pin) -> Mismatch:
    subject, colon, how = (pin.match or "").removeprefix("^").partition(": ")
    if not (subject and colon):
        return Mismatch(seen, "", sample, size, pin._replace(max_error=None))
    return Mismatch(seen, subject, sample, size, Pin(pin.raises, how, None))


def pooled(mismatches: Iterable[Mismatch]) -> Iterator[Pooled]:
    pools: dict[object, list[Mismatch]] = defaultdict(list)
    for found in mismatches:
        key = found.seen.key
        check = None if key.check in _SWEEP_VALUES else key.check
        pools[found.seen.names[-1], key.device, check, found.pin, bool(found.subject)].append(found)
    for pool in pools.values():
        left = sorted(pool, key=lambda m: (-m.size, m.seen.key.id, m.subject, m.sample))
        while left:
            reach = _widest_reach(left)
            worst = next(filter(reach.holds, left))
            pin = Pin(worst.pin.raises, _match(reach.subjects, worst), _limit(worst))
            cases = dict.fromkeys(m.seen for m in left if m.seen in reach.cases)
            yield from (Pooled(seen, pin, tuple(sorted(reach.samples))) for seen in cases)
            left = [m for m in left if not reach.holds(m)]


def _widest_reach(mismatches: list[Mismatch]) -> _Reach:
    """Of errors near the first in size, on much the same samples. It takes in no far smaller error."""
    least = _least_beside(mismatches[0])
    small = [m for m in mismatches if m.size * _WOBBLE < least]
    rows: dict[tuple[Observation, str], set[str]] = defaultdict(set)
    for found in mismatches:
        if found.size >= least:
            rows[found.seen, found.subject].add(found.sample)
    widest = max(rows.values(), key=len)
    reach = _Reach(frozenset(), frozenset(), frozenset())
    for (seen, subject), samples in sorted(rows.items(), key=lambda row: -len(row[1])):
        mostly = 2 * len(samples & widest) > len(samples | widest) and _SHAPES.isdisjoint(samples ^ widest)
        if samples == widest or (mostly and seen.key.check in _SWEEP_VALUES):
            wider = _Reach(reach.cases | {seen}, reach.subjects | {subject}, reach.samples | samples)
            if not reach.cases or not any(map(wider.holds, small)):
                reach = wider
    return reach


def _least_beside(worst: Mismatch) -> float:
    """The smallest error that may share its limit."""
    if _limit(worst) >= HUGE:
        return min(worst.size, _GARBAGE)
    return min(worst.size, 1) * _GROSS if worst.size >= _GROSS else worst.size / _SPREAD


def _limit(worst: Mismatch) -> float:
    if worst.size >= (_GROSS if worst.seen.key.check in _READ_LEFTOVERS else _WILD):
        return max(worst.size, HUGE)
    if worst.size >= _GARBAGE:
        return rounded_up(max(worst.size, 1) * 10)
    return min(rounded_up(worst.size * HEADROOM), _BETTER_THAN_ZEROS)


def _match(subjects: frozenset[str], worst: Mismatch) -> str | None:
    if not worst.subject:
        return worst.pin.match
    either = "|".join(sorted(subjects))
    return f"^{either if len(subjects) == 1 else f'({either})'}: {worst.pin.match}"
