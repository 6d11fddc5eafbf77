"""Which parts of a sharded job are absent."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import islice

from everydevice.model.cases import Run
from everydevice.model.jobs import lane_of

Shard = tuple[int, int]  # I of N

_MOST_LISTED = 1000


def missing_shards(runs: Iterable[Run]) -> list[Shard]:
    """A shard of another lane, commit or selection does not stand in for a missing one."""
    wholes: dict[Hashable, set[Shard]] = defaultdict(set)
    for run in runs:
        if shard := run.selection.shard:
            chosen = map(frozenset, (run.selection.devices, run.selection.dtypes, run.selection.checks))
            wholes[lane_of(run), run.commit, *chosen, shard[1]].add(shard)
    missing: set[Shard] = set()
    for present in wholes.values():
        _, total = min(present)
        implied = ((index, total) for index in range(1, total + 1))
        missing.update(islice((shard for shard in implied if shard not in present), _MOST_LISTED))
    return sorted(missing)
