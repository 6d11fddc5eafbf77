import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from everydevice.report import escape
from everydevice.report.blocks import Code, Table
from everydevice.report.markdown import lay_out_markdown

PIECES = [
    *"`|\\*_<>[]()!#@:~$&-+=.1a \n\r\t\x1b\x9b\u202e\xa0",
    "```",
    "::",
    "##[",
    "http://",
    "www.",
    "&lt;",
]
texts = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
quick = settings(max_examples=150, derandomize=True, deadline=None, database=None)
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def inline_parts(source):
    return [token.children for token in MARKDOWN.parse(source) if token.type == "inline"]


@quick
@given(texts)
def test_terminal_text_has_no_control_or_command(text):
    for shown in (escape.terminal_text(text), escape.terminal_line(text), escape.json_for_display(text)):
        assert not re.search("[\x00-\x08\x0b-\x1f\x80-\x9f\u202e]", shown)
        assert "##[" not in shown
        assert not any(line.lstrip().startswith("::") for line in shown.split("\n"))
    assert "\n" not in escape.terminal_line(text)
    assert json.loads(escape.json_for_display(text)) == text


@quick
@given(texts)
def test_markdown_reads_back_as_the_same_text(text):
    due = escape.terminal_line(text).strip()
    [prose] = inline_parts(escape.markdown_text(text)) or [[]]
    *_, cell, last = inline_parts(lay_out_markdown([Table([["a", "b"], [Code(text), "end"]])]))
    for parts in (prose, cell):
        assert {part.type for part in parts} <= {"text", "code_inline"}
        assert "".join(part.content for part in parts) == due
    assert last[0].content == "end"
    [block] = MARKDOWN.parse(escape.markdown_block(text))
    assert block.content == escape.terminal_text(text).strip("\n") + "\n"


@pytest.mark.parametrize(
    "text",
    ["ask @someone", "see #12", "GH-12", "in 3f2a9c1", "a :tada:", "www.x", "https://x", "a@b.org", "$x$"],
)
def test_what_github_would_link_or_draw_goes_in_a_code_span(text):
    assert escape.markdown_text(text) == f"`{text}`"


def test_ordinary_text_is_left_alone():
    assert (
        escape.markdown_text("No complex kernels (yet), as of 2.13.")
        == "No complex kernels (yet), as of 2.13."
    )
    assert escape.terminal_text("a.py::test_é[cpu]\r\n\tnext") == "a.py::test_é[cpu]\n\tnext"
