"""The report as JSON, with nothing cut."""

from collections import Counter
from typing import Any

import msgspec

from everydevice.model.cases import Outcome
from everydevice.report.changes import TITLES, Comparison
from everydevice.report.escape import json_for_display
from everydevice.report.groups import SECTIONS, Group
from everydevice.report.summary import UNKEPT, Report

REPORT_VERSION = 1


def render_json(report: Report) -> str:
    outcomes = Counter([entry.case.outcome for entry in report.entries])
    judged, left_out = report.samples
    document = {
        "version": REPORT_VERSION,
        "red": report.red,
        "complete": not report.gaps,
        "problems": report.problems,
        "warnings": report.warnings,
        "total": len(report.entries),
        "counts": {outcome.value: outcomes[outcome] for outcome in Outcome},
        "statuses": {status.name: count for status, count in report.statuses.items()},
        "kinds": report.kinds,
        "samples": {"judged": judged, "left_out": left_out},
        "files": [
            {"source": None if r.source == UNKEPT else r.source, "cases": len(r.cases), "run": r.run}
            for r in report.results
        ],
        **{
            section: [_group(report, group) for group in report.groups if group.section == section]
            for section in SECTIONS
        },
        "grid": {
            grid.device or "": {
                row: {dtype or "": status.name for dtype, status in cells.items()}
                for row, cells in grid.rows.items()
            }
            for grid in report.grids
        },
        "comparison": report.comparison and _comparison(report.comparison),
    }
    return msgspec.json.format(json_for_display(document)) + "\n"


def _group(report: Report, group: Group) -> dict[str, Any]:
    cases = []
    for position, text in group.members.items():
        case, _, _, run = report.entries[position]
        failure = {"message": text, "rerun": case.rerun} if group.section == "failures" else {}
        cases.append({"id": case.id, "job": report.results[run].run.job, **failure})
    heading = {"status": group.status.name, "label": group.label, "text": group.text, "issue": group.issue}
    return {**heading, "cases": cases}


def _comparison(comparison: Comparison) -> dict[str, Any]:
    changes: dict[str, list[dict[str, str | None]]] = {kind: [] for kind in TITLES}
    for kind, node_id, job, before, after, _ in comparison.changes:
        states = {"before": before.name if before else None, "after": after.name if after else None}
        changes[kind].append({"id": node_id, "job": job, **states})
    return {
        "sources": comparison.sources,
        "problems": comparison.problems,
        "unchanged": comparison.unchanged,
        **changes,
    }
