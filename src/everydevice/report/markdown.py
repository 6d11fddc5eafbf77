"""Blocks as Markdown, for a pull request's comment or a job's summary."""

from collections.abc import Iterable

from everydevice.report.blocks import Block, Code, Excerpt, Heading, Line, Prose, Span, Strong, Table
from everydevice.report.escape import markdown_block, markdown_code, markdown_text

COMMENT_LIMIT = 65_000  # GitHub's is 65,536 characters; the rest is for whoever posts it


def lay_out_markdown(blocks: Iterable[Block]) -> str:
    parts: list[str] = []
    in_list = False
    for block in blocks:
        is_item = isinstance(block, Line) and block.depth > 0
        parts += ["\n" if in_list and is_item else "\n\n", _block(block, first=not parts)]
        in_list = is_item
    return "".join(parts[1:]) + "\n"


def _block(block: Block, *, first: bool) -> str:
    match block:
        case Heading(spans):
            return ("## " if first else "### ") + "".join(map(_span, spans))
        case Line(spans, depth):
            return ("  " * (depth - 1) + "- " if depth else "") + "".join(map(_span, spans))
        case Excerpt(text):
            return markdown_block(text)
        case Table(rows):
            header, *body = ([_span(span).replace("|", "\\|") for span in row] for row in rows)
            rule = ["---", *[":-:"] * (len(header) - 1)]
            return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *body))


def _span(span: Span) -> str:
    match span:
        case Prose(text):
            return markdown_text(text)
        case Code(text):
            return markdown_code(text)
        case Strong(text, tone):
            shown = text.replace("*", "\\*")
            return f"**{shown}**" if tone in ("bad", None) else shown
        case str():
            return span
