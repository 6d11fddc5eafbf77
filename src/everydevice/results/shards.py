"""Which parts of a sharded job are absent."""

from collections.abc import Iterable
from itertools import islice

from everydevice.model.cases import Run

_MOST_LISTED = 1000


def missing_shards(runs: Iterable[Run]) -> list[tuple[int, int]]:
    """The shards, as (I, N), that the runs of one job imply and lack."""
    present = {run.selection.shard for run in runs if run.selection.shard}
    totals = sorted({total for _, total in present})
    implied = ((index, total) for total in totals for index in range(1, total + 1))
    return list(islice((shard for shard in implied if shard not in present), _MOST_LISTED))
