"""Test names, messages and reasons, made safe to print or to put in Markdown."""

import re

import msgspec

# Controls but tab and newline, the marks that reorder or break a line, and what UTF-8 cannot encode.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub Actions obeys `::name` after any indent, and the older `##[name]` anywhere; Azure obeys `##vso[`.
_LEADING_COMMAND = re.compile(r"^([^\S\n]*)::", re.MULTILINE)
_INLINE_COMMAND = re.compile(r"(##(?:vso)?)\[")
_BACKTICKS = re.compile("`+")
# Prose that holds none of these means nothing to Markdown. GitHub finds mentions, issues, commits, emoji
# and addresses after it has read backslashes, so only a code span stops them.
_MARKUP = re.compile(
    r"[^\w ,.;:'\"()/?!%=+-]|_|:\S|\w\.[^\W\d]|www\.|gh-\d|[0-9a-f]{7}|^[^\w(]|^\d+[.)]", re.IGNORECASE
)


def terminal_text(text: str) -> str:
    """Lines that hold no control sequence, and that no CI runner takes as a command."""
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    if "::" in shown:
        shown = _LEADING_COMMAND.sub(r"\1\\::", shown)
    return _INLINE_COMMAND.sub(r"\1\\[", shown) if "##" in shown else shown


def terminal_line(text: str) -> str:
    """Like `terminal_text`, on one line."""
    return terminal_text(text.replace("\r\n", " ").replace("\n", " ").replace("\t", " "))


def markdown_code(text: str) -> str:
    """A code span, for ids, commands and messages."""
    line = terminal_line(text).strip()
    if not line:
        return ""
    fence = "`" * (_longest_backticks(line) + 1)
    padding = " " if "`" in line else ""
    return f"{fence}{padding}{line}{padding}{fence}"


def markdown_text(text: str) -> str:
    """Inline prose: as it is if it is plain words, and otherwise a code span."""
    line = terminal_line(text).strip()
    return markdown_code(line) if _MARKUP.search(line) else line


def markdown_block(text: str) -> str:
    """A fenced block. It must start a line, with no indent."""
    lines = terminal_text(text).strip("\n")
    fence = "`" * max(3, _longest_backticks(lines) + 1)
    return f"{fence}text\n{lines}\n{fence}"


def json_for_display(value: object) -> str:
    """JSON that can be printed to a CI log, or put inside a `script` element, which only "<" can end."""
    text = msgspec.json.encode(value).replace(b"<", b"\\u003c").replace(b"##", b"#\\u0023").decode()
    return text if text.isascii() else _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def shorten(text: str, limit: int) -> str:
    """At most `limit` characters. Shorten first and escape afterwards."""
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _longest_backticks(text: str) -> int:
    return max(map(len, _BACKTICKS.findall(text)), default=0)
