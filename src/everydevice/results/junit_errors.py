"""From a JUnit `<failure>` or `<error>`, as each runner words it, to a `Failure`."""

import re
from xml.etree.ElementTree import Element

from everydevice.model.cases import Failure, Kind
from everydevice.model.failures import MESSAGE_LIMIT, kind_of

_PHASE = re.compile(r'failed on (setup|teardown) with "(.*?)"?', re.DOTALL)
_RAISED = re.compile(
    r"(?:[\w$<>]+\.)*((?:[A-Z]\w*)?(?:Error|Exception|Warning|Exit|Failure)|Failed)(?::\s*|$)"
)
_SAYS_NOTHING = re.compile(
    r"((test|collection|setup|teardown|assertion) )*(fail(ed|ure)?|error)?\.?", re.IGNORECASE
)
_SHORTENED = re.compile(r"full report in element text\]")  # by pytest
_MARKED = re.compile(r"(?:^E(?: .*)?$\n?)+", re.MULTILINE)  # pytest's lines for one exception
_STACK_FRAME = re.compile(r"\s+at \S|Traceback \(most recent|stack backtrace:")
_CRASH = re.compile(r"worker '\w+' crashed while running|SEGFAULT$|Subprocess aborted$")
_TIMEOUT = re.compile(r"Timeout( \(?>\d.*)?$")
_OUTPUT_LINES = 5


def read_failure(element: Element, case: Element) -> Failure:
    message = element.get("message", "").strip()
    if phase := _PHASE.fullmatch(message):
        message = phase[2]
    if _SAYS_NOTHING.fullmatch(message) or _SHORTENED.search(message):
        message = _gist(text_of(element)) or _last_output(case) or message
    raises = element.get("type", "").rpartition(".")[2] or None
    if named := _RAISED.match(message):
        raises, message = named[1], message[named.end() :]
    elif raises is None and message.startswith("assert "):
        raises = "AssertionError"
    message = message[:MESSAGE_LIMIT]
    in_teardown = phase is not None and phase[1] == "teardown"
    return Failure(_kind(element.tag, raises, message), message, raises, teardown=in_teardown)


def text_of(element: Element) -> str:
    return "".join(element.itertext()).strip()


def _gist(text: str) -> str:
    """The error's own words, out of a traceback."""
    lines = text.splitlines()
    if marked := _MARKED.findall(text):
        return "\n".join(line[1:].strip() for line in marked[-1].splitlines())
    if "Traceback (most recent call last):" in lines:
        frames = [number for number, line in enumerate(lines) if line.startswith('  File "')]
        lines = [line for line in lines[max(frames, default=0) :] if not line.startswith("  ")]
    return "\n".join(line for line in lines if not _STACK_FRAME.match(line)).strip()


def _last_output(case: Element) -> str:
    output = (case.findtext("system-err") or "").strip() or (case.findtext("system-out") or "").strip()
    return "\n".join(output[-MESSAGE_LIMIT:].splitlines()[-_OUTPUT_LINES:])


def _kind(tag: str, raises: str | None, message: str) -> Kind:
    if _CRASH.match(message):
        return Kind.CRASH
    if _TIMEOUT.match(message):
        return Kind.TIMEOUT
    if raises == "NotImplementedError":
        return Kind.NOT_IMPLEMENTED
    if raises in ("RuntimeError", "TypeError"):
        return kind_of(RuntimeError(message))
    if raises and _RAISED.fullmatch(raises):
        return Kind.WRONG_VALUE if re.search("Assertion|Failure|Failed", raises) else Kind.RAISED
    return Kind.RAISED if tag.lower().endswith("error") else Kind.WRONG_VALUE
