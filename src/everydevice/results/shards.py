"""Which parts of a sharded job are absent."""

from collections.abc import Iterable

from everydevice.model.cases import Run


def missing_shards(runs: Iterable[Run]) -> list[tuple[int, int]]:
    """The shards, as (I, N), that the runs of one job imply and lack."""
    present = {run.selection.shard for run in runs if run.selection.shard}
    totals = sorted({total for _, total in present})
    return [(i, total) for total in totals for i in range(1, total + 1) if (i, total) not in present]
