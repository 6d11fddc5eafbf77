"""Blocks as text, for a terminal or a CI log."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import MappingProxyType

import click

from everydevice.report.blocks import Block, Excerpt, Heading, Line, Span, Strong, Table
from everydevice.report.escape import terminal_line, terminal_text

_COLOURS = MappingProxyType({"bad": "red", "doubt": "yellow", "known": "magenta", "good": "green"})
_WIDEST_PADDING = 70  # one long name should not push every row's cells off the screen


def lay_out_text(blocks: Iterable[Block]) -> str:
    """Text with colours, which `click.echo` drops unless it writes to a terminal."""
    lines: list[str] = []
    for before, block in pairwise([None, *blocks]):
        match block:
            case Heading(spans):
                lines += ["", click.style("".join(map(_styled, spans)), bold=True)]
            case Line(spans, depth):
                if not depth and isinstance(before, Line) and before.depth:  # a list has ended
                    lines.append("")
                lines.append("  " * depth + "".join(map(_styled, spans)))
            case Excerpt(text):
                lines += [f"  | {line}".rstrip() for line in terminal_text(text).split("\n")]
            case Table(rows):
                lines += _table(rows)
    return "\n".join(lines).lstrip("\n") + "\n"


def _table(rows: list[list[Span]]) -> Iterator[str]:
    lengths = [[len(_plain(span)) for span in row] for row in rows]
    widths = [min(max(column), _WIDEST_PADDING) for column in zip(*lengths, strict=True)]
    for row, used in zip(rows, lengths, strict=True):
        cells = (_styled(span) + " " * (w - n) for span, w, n in zip(row, widths, used, strict=True))
        yield ("  " + "  ".join(cells)).rstrip()


def _plain(span: Span) -> str:
    return span if isinstance(span, str) else terminal_line(span.text)


def _styled(span: Span) -> str:
    if isinstance(span, Strong) and span.tone:
        return click.style(_plain(span), fg=_COLOURS.get(span.tone))
    return _plain(span)
