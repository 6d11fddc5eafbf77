"""What the text and Markdown reports say, as blocks that each of them lays out."""

from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from functools import reduce
from itertools import groupby, islice
from typing import NamedTuple

from everydevice.report.changes import TITLES, Comparison
from everydevice.report.escape import shorten
from everydevice.report.grid import Grid, short_dtype
from everydevice.report.groups import SECTIONS, Group
from everydevice.report.status import PASSED, Status, Tone, merged
from everydevice.report.summary import UNKEPT, Report, counted, run_facts

DEFAULT_LIMIT = 10
_WIDTH = 300  # of a name, reason or note


class Prose(NamedTuple):
    """Users' words. A plain `str` among spans is ours, and is not escaped."""

    text: str


class Code(NamedTuple):
    text: str


class Strong(NamedTuple):
    text: str
    tone: Tone | None = None


Span = str | Prose | Code | Strong


class Heading(NamedTuple):
    spans: Sequence[Span]


class Line(NamedTuple):
    spans: Sequence[Span]
    depth: int = 0  # above 0, an item of a list


class Excerpt(NamedTuple):
    text: str


class Table(NamedTuple):
    rows: list[list[Span]]  # the first is the header


Block = Heading | Line | Excerpt | Table


def outline(report: Report, limit: int | None) -> Iterator[Block]:
    """Lists stop after `limit` items, and tables after four times as many rows. Each cut says so."""
    yield from _overview(report, limit)
    if report.comparison:
        yield from _comparison(report.comparison, limit)
    for section, title in SECTIONS.items():
        if groups := [group for group in report.groups if group.section == section]:
            yield Heading([title])
            describe, noun = (_failure, "cause") if section == "failures" else (_reason, "group")
            shown = _first(section, groups, limit) if limit else groups
            for group in shown:
                yield from describe(report, group, limit)
            yield from rest(groups, len(shown), noun)
    grids = [grid for grid in report.grids if grid.device or grid.dtypes != [None]]
    for grid in grids[:limit]:
        yield from _grid(grid, limit and 4 * limit)
    yield from rest(grids, limit, "device")
    yield Heading(["Run" if len(report.results) == 1 else "Files"])
    for results in report.results[:limit]:
        facts = "; ".join(f"{name} {value}" for name, value in run_facts(results).items())
        name: list[Span] = [] if results.source == UNKEPT else [Code(results.source), ": " * bool(facts)]
        yield Line([*name, Prose(shorten(facts, 2 * _WIDTH))], 1)
    yield from rest(report.results, limit, "file")


def result(report: Report) -> Iterator[Block]:
    yield Heading([Strong(*report.headline)])
    counts = [Strong(f"{count:,} {status.label}", status.tone) for status, count in report.statuses.items()]
    yield Line([counted(len(report.entries), "case"), ": " if counts else "", *_joined(counts)])


def _first(section: str, groups: list[Group], limit: int) -> list[Group]:
    few = min(limit, 5)
    if section in ("unchecked", "notes"):
        return groups[:few]
    # The missing kernels that stop the most cases are what to write next, so a few always show.
    missing = [group for group in groups[limit:] if group.merely_missing]
    return groups[:limit] + missing[: max(0, few - sum(group.merely_missing for group in groups[:limit]))]


def _overview(report: Report, limit: int | None) -> Iterator[Block]:
    yield from result(report)
    judged, left_out = report.samples
    if judged or left_out:
        yield Line([f"Samples: {judged:,} judged, {left_out:,} left out"])
    if kinds := [f"{count:,} {kind}" for kind, count in report.kinds.items()]:
        yield Line([f"Unexpected failures: {', '.join(kinds)}"])
    for problem in report.problems[:limit]:
        yield Line([Strong("Problem:", "bad"), " ", Prose(shorten(problem, 2 * _WIDTH))], 1)
    yield from rest(report.problems, limit, "problem")
    for warning in report.warnings:
        yield Line([Strong("Warning:", "doubt"), " ", Prose(shorten(warning, _WIDTH))], 1)


def _comparison(comparison: Comparison, limit: int | None) -> Iterator[Block]:
    yield Heading(["Compared with ", Code(shorten(", ".join(comparison.sources), _WIDTH))])
    yield Line([f"{len(comparison.changes):,} changed, {comparison.unchanged:,} unchanged"])
    for problem in comparison.problems[:limit]:
        yield Line([Strong("The earlier run is incomplete:", "doubt"), " ", Prose(problem)], 1)
    for kind, run in groupby(comparison.changes, key=lambda change: change.kind):
        changes = list(run)
        yield Line([Strong(f"{TITLES[kind]}: {len(changes):,}")], 1)
        for change in changes[:limit]:
            job: list[Span] = [" in ", Code(shorten(change.job, _WIDTH))] if change.job else []
            states = f": was {_label(change.before)}, now {_label(change.after)}"
            yield Line([Code(shorten(change.id, _WIDTH)), *job, states], 2)
        yield from rest(changes, limit, "case", depth=2)


def _failure(report: Report, group: Group, limit: int | None) -> Iterator[Block]:
    cases = [report.entries[position].case for position in group.members]
    facets = (
        _some([c.device for c in cases] + [c.dtype for c in cases]),
        _some([case.check for case in cases], "check: "),
        _some([*group.samples], "samples: "),
    )
    places = shorten("; ".join(filter(None, facets)), _WIDTH)
    where: list[Span] = [" (", Prose(places), ")"] if places else []
    tests = len({report.entries[position].row for position in group.members})
    size = counted(len(cases), "case") + f" of {tests:,} tests" * (1 < tests < len(cases))
    yield Line([Strong(size, "bad"), ", ", Prose(group.label), *where])
    message = group.text.strip() or "(no message)"
    if limit:
        lines = shorten(message, 2 * _WIDTH).split("\n")
        message = "\n".join(lines[:6] + ["..."] * (len(lines) > 6))
    yield Excerpt(message)
    yield from _members(report, group, limit and 3, depth=1)
    if listed := next((case for case in cases if case.expected), None):
        reason = Prose(shorten(listed.reason or "no reason given", _WIDTH))
        yield Line([Code(shorten(listed.id, _WIDTH)), " is listed, but for another failure: ", reason], 1)
    if rerun := next((case.rerun for case in cases if case.rerun), None):
        yield Line(["Rerun: ", Code(rerun)], 1)


def _reason(report: Report, group: Group, limit: int | None) -> Iterator[Block]:
    spans: list[Span] = [Strong(counted(len(group.members), "case"), group.status.tone)]
    spans += [", ", Prose(group.label)] if group.label else []
    spans += [": ", Prose(shorten(group.text, _WIDTH) if limit else group.text)] if group.text else []
    spans += [" (", Code(shorten(group.issue, _WIDTH)), ")"] if group.issue else []
    yield Line(spans, 1)
    yield from _members(report, group, limit and 1, depth=2)


def _members(report: Report, group: Group, limit: int | None, depth: int) -> Iterator[Block]:
    several_jobs = len({results.run.job for results in report.results}) > 1
    # Where only a few fit, different tests say more than one test's dtypes.
    firsts = {report.entries[position].row: position for position in reversed(group.members)}
    positions = list(dict.fromkeys([*sorted(firsts.values()), *group.members]))
    shown = limit if limit and len(positions) > limit + 1 else len(positions)
    for position in positions[:shown]:
        entry = report.entries[position]
        job = several_jobs and report.results[entry.run].run.job
        name = Code(shorten(entry.case.id, _WIDTH) if limit else entry.case.id)
        yield Line([name, " in ", Code(shorten(job, _WIDTH))] if job else [name], depth)
    if more := len(positions) - shown:
        others = _some([_row_name(report.entries[p].row) for p in sorted(firsts.values())[shown:]], most=8)
        names: list[Span] = [", also of ", Code(shorten(others, _WIDTH))] if others else []
        yield Line([f"and {counted(more, 'more case')}", *names], depth)


def _some(names: Sequence[str | None], label: str = "", most: int = 5) -> str:
    distinct = list(dict.fromkeys(filter(None, names)))
    return label + ", ".join(distinct[:most] + ["..."] * (len(distinct) > most)) if distinct else ""


def _row_name(row: str) -> str:
    return row.removeprefix("conform::")


def _grid(grid: Grid, limit: int | None) -> Iterator[Block]:
    yield Heading(["Support on ", Prose(grid.device)] if grid.device else ["Support, with no device"])
    worst = Counter(reduce(merged, cells.values()) for cells in grid.rows.values())
    tally = [Strong(f"{worst[status]:,} {status.label}", status.tone) for status in sorted(worst)]
    yield Line([counted(len(grid.rows), "test"), ", each by its worst case: ", *_joined(tally, "; ")])
    header = (Prose(short_dtype(dtype)) for dtype in grid.dtypes)
    rows: list[list[Span]] = [["", *header, *["how it fails"] * bool(grid.faults)]]
    shown: set[Status] = set()
    if limit and len(grid.rows) > limit:  # a few of the many that pass would say nothing
        limit = min(limit, sum(count for status, count in worst.items() if status.tone in ("bad", "known")))
    for name, cells in islice(grid.rows.items(), limit):
        shown.update(cells.values())
        row = [Strong(s.word, s.tone) if (s := cells.get(dtype)) else "" for dtype in grid.dtypes]
        faults = (
            f"{kind} ({_some([*checks], most=3)})" if checks else kind
            for kind, checks in grid.faults.get(name, {}).items()
        )
        how = [Prose(shorten("; ".join(faults), 60 if limit else _WIDTH))] * bool(grid.faults)
        rows.append([Code(shorten(_row_name(name), _WIDTH)), *row, *how])
    if shown:
        yield Table(rows)
        yield from rest(grid.rows, limit, "row")
    if unclear := [s for s in sorted(shown) if s is not PASSED and s.word.lower() not in s.name]:
        yield Line(["Key: ", *_joined([Code(f"{status.word} = {status.label}") for status in unclear], "; ")])


def rest(items: Sized, limit: int | None, noun: str, depth: int = 0) -> Iterator[Block]:
    if limit is not None and len(items) > limit:
        yield Line([f"and {counted(len(items) - limit, f'more {noun}')}"], depth)


def _joined(spans: Sequence[Span], separator: str = ", ") -> list[Span]:
    return [part for span in spans for part in (separator, span)][1:]


def _label(status: Status | None) -> str:
    return status.label if status else "absent"
