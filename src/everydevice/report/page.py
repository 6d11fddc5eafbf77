"""The report as one HTML page that needs nothing beside it."""

import base64
import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from markupsafe import Markup

from everydevice.model.cases import Case
from everydevice.model.names import CHECKS, DEVICES, DTYPES
from everydevice.report.changes import TITLES, Comparison
from everydevice.report.escape import json_for_display
from everydevice.report.grid import MERELY_MISSING, in_order, short_dtype
from everydevice.report.groups import SECTIONS, Group, label_of
from everydevice.report.page_header import page_header
from everydevice.report.status import STATUSES, notes_of
from everydevice.report.summary import Report

if TYPE_CHECKING:
    from everydevice.report.timeline import Timeline

DETAIL_LIMIT = 20_000  # characters of one case's traceback and output
_SCRIPTS = ("dom.js", "cases.js", "detail.js", "grid.js", "lists.js", "history.js", "main.js")


class _Texts(dict[str, int]):
    """Numbers each distinct text, so that the page holds and searches it once."""

    def __missing__(self, text: str) -> int:
        self[text] = number = len(self)
        return number


class _Story(msgspec.Struct, omit_defaults=True, gc=False):
    """What only some cases have. Numbers stand for texts."""

    outcome: str
    failures: list[tuple[int, int, str | None, float | None]] = []
    notes: list[int] = []
    attempts: list[str] = []
    reason: int | None = None
    issue: int | None = None
    detail: int | None = None
    expected: str | None = None
    rerun: str | None = None


def render_html(report: Report, timeline: "Timeline | None" = None) -> str:
    script = "\n".join(map(_asset, _SCRIPTS))
    return Markup(_asset("page.html")).format(
        headline=report.headline[0],
        header=page_header(report),
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=Markup(json_for_display(_data(report, timeline))),
    )


def _asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text(encoding="utf-8")


def _data(report: Report, timeline: "Timeline | None") -> dict[str, Any]:
    """Cases are stored by column, which is small and which the browser filters quickly."""
    entries = report.entries
    cases = [entry.case for entry in entries]
    texts = _Texts()
    dtype = _column([case.dtype for case in cases], DTYPES)
    return {
        "statuses": [status._asdict() for status in STATUSES],
        "id": [case.id for case in cases],
        "status": [entry.status.rank for entry in entries],
        "run": [entry.run for entry in entries],
        "row": _column([entry.row for entry in entries]),
        "device": _column([case.device for case in cases], DEVICES),
        "dtype": dtype | {"short": [short_dtype(name) for name in dtype["names"]]},
        "check": _column([case.check for case in cases], CHECKS),
        "job": _column([report.results[entry.run].run.job for entry in entries]),
        "judged": [case.judged for case in cases],
        "leftOut": [case.left_out for case in cases],
        "milliseconds": [case.duration * 1000 // 1 for case in cases],
        "story": [_story(case, texts) for case in cases],
        "sections": dict(SECTIONS),
        "merelyMissing": MERELY_MISSING,
        "groups": [_group(group, texts) for group in report.groups],
        "texts": list(texts),
        "sources": [results.source for results in report.results],
        "comparison": report.comparison and _comparison(report.comparison),
        "history": timeline,
    }


def _group(group: Group, texts: _Texts) -> dict[str, Any]:
    return {
        "section": group.section,
        "rank": group.status.rank,
        "label": group.label,
        "issue": group.issue,
        "members": list(group.members),
        "texts": [texts[text] for text in group.members.values()],
        "samples": [sample for sample in group.samples if sample],
    }


def _comparison(comparison: Comparison) -> dict[str, Any]:
    return {
        "titles": dict(TITLES),
        "sources": comparison.sources,
        "problems": comparison.problems,
        "unchanged": comparison.unchanged,
        "changes": [
            (kind, node_id, job, before and before.rank, after and after.rank, position)
            for kind, node_id, job, before, after, position in comparison.changes
        ],
    }


def _column(values: list[str | None], usual: Iterable[str] = ()) -> dict[str, Any]:
    names = in_order(values, tuple(usual))
    numbers = {name: number for number, name in enumerate(names)}
    return {"names": names, "of": [numbers[value] for value in values]}


def _story(case: Case, texts: _Texts) -> _Story | None:
    told = case.failures or case.notes or case.reason or case.detail or case.expected or case.rerun
    if not told and len(case.attempts) < 2:
        return None
    return _Story(
        outcome=case.outcome,
        failures=[(texts[label_of(f)], texts[f.message], f.sample, f.error) for f in case.failures],
        notes=[texts[note] for note in notes_of(case)],
        attempts=[attempt.outcome for attempt in case.attempts] if len(case.attempts) > 1 else [],
        reason=texts[case.reason] if case.reason else None,
        issue=texts[case.issue] if case.issue else None,
        detail=texts[_ends(case.detail)] if case.detail else None,
        expected=case.expected,
        rerun=case.rerun,
    )


def _ends(detail: str) -> str:
    if len(detail) <= DETAIL_LIMIT:
        return detail
    half = DETAIL_LIMIT // 2
    gap = f"[{len(detail) - DETAIL_LIMIT:,} characters left out here are in the results file]"
    return f"{detail[:half]}\n{gap}\n{detail[-half:]}"
