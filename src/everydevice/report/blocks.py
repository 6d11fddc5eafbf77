"""The blocks in which reports are written once, to be laid out as text or as Markdown."""

from collections.abc import Iterator, Sequence, Sized
from typing import NamedTuple

from everydevice.report.escape import shorten
from everydevice.report.status import Tone

WIDTH = 300  # of a name, reason or note
_MESSAGE_LINES = 6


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


def code(text: str) -> Code:
    return Code(shorten(text, WIDTH))


def prose(text: str) -> Prose:
    return Prose(shorten(text, WIDTH))


def after(words: str, span: Prose | Code) -> list[Span]:
    """Our words and then the span, or nothing if the span is empty."""
    return [words, span] if span.text else []


def remark(label: str, tone: Tone, text: str) -> Line:
    return Line([Strong(f"{label}:", tone), " ", Prose(shorten(text, 2 * WIDTH))], 1)


def excerpt(message: str, *, whole: bool = False) -> Excerpt:
    """The start of an error's message."""
    text = message.strip() or "(no message)"
    if whole:
        return Excerpt(text)
    lines = shorten(text, 2 * WIDTH).split("\n")
    if len(lines) > _MESSAGE_LINES:
        lines[_MESSAGE_LINES:] = ["..."]
    return Excerpt("\n".join(lines))


def rest(items: Sized, limit: int | None, noun: str, depth: int = 0) -> Iterator[Block]:
    """Says how many items a list that stopped at `limit` left out."""
    if limit is not None and len(items) > limit:
        yield Line([f"and {counted(len(items) - limit, f'more {noun}')}"], depth)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def error_text(raises: str | None, message: str) -> str:
    return ": ".join(filter(None, (raises, message.strip())))
