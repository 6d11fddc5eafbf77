"""JUnit XML from any runner. Header totals are ignored, because they often disagree with the elements."""

import codecs
import contextlib
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NoReturn
from xml.etree.ElementTree import Element, ParseError, XMLPullParser
from xml.parsers import expat

from msgspec.structs import replace

from everydevice.errors import UsageError
from everydevice.model.cases import FAILING, Attempt, Case, End, Failure, Kind, Outcome, Results, Run
from everydevice.results.junit_errors import read_failure, text_of

MAX_DEPTH = 100
_CHUNK = 1 << 14
_DETAIL_LIMIT = 20_000

_FINAL = ("failure", "error")
_BEFORE_A_PASS = ("flakyFailure", "flakyError")
_OTHER_ATTEMPTS = (*_BEFORE_A_PASS, "rerunFailure", "rerunError", "rerun")
_NOT_RUN = frozenset({"notrun", "disabled", "skipped", "suppressed", "ignored"})
_FAILED = frozenset({"fail", "failed", "failure", "error"})
_NEVER_STARTED = ("Unable to find executable", "Required Files Missing", "Fixture dependency failed")  # ctest
UNRECORDED = Failure(Kind.RAISED, "an earlier attempt failed; pytest-rerunfailures does not record how")


def parse_junit(data: bytes, source: str) -> Results:
    cases: dict[str, Case] = {}
    repeated: dict[str, list[Case]] = {}
    retried: set[str] = set()
    suite_of: dict[str, int] = {}
    interrupted = False
    for element, suite, by_pytest in _testcases(data.removeprefix(codecs.BOM_UTF8).lstrip(), source):
        attributes = element.attrib
        name, classname = attributes.get("name", ""), attributes.get("classname", "")
        if not (name or classname or len(element)):
            interrupted = True  # what pytest writes for the test that was running
            continue
        prefix = _prefix(classname, attributes.get("file"), by_pytest)
        node_id = prefix + name if prefix or not by_pytest else _collected_file(name, element)
        duration = _seconds(attributes.get("time", "0"))
        if len(element) or "status" in attributes or "result" in attributes:
            case = _read_case(node_id or "(unnamed)", duration, element)
        else:
            case = Case(id=node_id, outcome=Outcome.PASSED, duration=duration)
        first = cases.setdefault(case.id, case)
        if first is not case:
            repeated.setdefault(case.id, [first]).append(case)
            if by_pytest and suite_of[case.id] == suite:
                retried.add(case.id)
        suite_of[case.id] = suite
    for node_id, parts in repeated.items():
        cases[node_id] = _fold(parts, retried=node_id in retried)
    return Results(source=source, run=Run(), cases=list(cases.values()), end=None if interrupted else End())


def _testcases(data: bytes, source: str) -> Iterator[tuple[Element, int, bool]]:
    """Each case, the number of its suite, and whether pytest wrote it. Memory holds one case at a time."""
    depth = suite = 0
    by_pytest = False
    try:
        _check_prolog(data, source)
        for events in _batches(data):
            for event, element in events:
                if event == "end":
                    depth -= 1
                    if element.tag == "testcase":
                        yield element, suite, by_pytest
                        element.clear()
                    elif element.tag == "testsuite":
                        yield from _suite_errors(element, suite)
                        element.clear()
                    continue
                depth += 1
                if depth > MAX_DEPTH:
                    raise UsageError(f"{source}: elements nest deeper than the limit of {MAX_DEPTH}.")
                if element.tag != "testcase" and element.tag in ("testsuite", "testsuites"):
                    suite += element.tag == "testsuite"
                    by_pytest = by_pytest or element.get("name") in ("pytest", "pytest tests")
    except (ParseError, expat.ExpatError, ValueError, LookupError) as error:
        raise UsageError(f"{source}: cut short or not well-formed XML: {error}") from None


def _batches(data: bytes) -> Iterator[list[Any]]:
    parser: XMLPullParser[Element] = XMLPullParser(("start", "end"))
    position, size = 0, _CHUNK
    while position < len(data):
        parser.feed(data[position : position + size])
        position += size
        events = list(parser.read_events())
        size = _CHUNK if events else 2 * size  # expat rescans an unfinished token at every feed
        yield events
    parser.close()
    yield list(parser.read_events())


def _check_prolog(data: bytes, source: str) -> None:
    """Read up to the root element, before any entity can be expanded."""

    def doctype(name: str, system: str | None, public: str | None, has_declarations: bool) -> None:
        if has_declarations or system:
            raise UsageError(f"{source}: a DOCTYPE with entity declarations or an outside DTD is refused.")

    def root(tag: str, attributes: object) -> NoReturn:
        if tag not in ("testsuites", "testsuite"):
            raise UsageError(f"{source}: not JUnit XML: its root element is {tag[:50]!r}, not 'testsuites'.")
        raise StopIteration

    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler, parser.StartElementHandler = doctype, root
    with contextlib.suppress(StopIteration):
        parser.Parse(data, True)


def _suite_errors(element: Element, suite: int) -> Iterator[tuple[Element, int, bool]]:
    """A suite that fails to start may hold its error outside any case."""
    if errors := element.findall("error") + element.findall("failure"):
        case = Element("testcase", name=element.get("name", ""))
        case.extend(errors)
        yield case, suite, False


@lru_cache(maxsize=256)
def _prefix(classname: str, file: str | None, by_pytest: bool) -> str:
    """What comes before the test's name. Python's `tests.test_a.TestB` gives `tests/test_a.py::TestB::`."""
    parts = classname.split(".")
    module = file.removesuffix(".py").replace("\\", "/").split("/") if file and file.endswith(".py") else []
    if not module or parts[: len(module)] != module:
        module = parts[:]
        while module and module[-1][:1].isupper():
            module.pop()
        if not (classname and module and (by_pytest or module[-1].startswith("test_"))):
            return classname and f"{classname}::"
    return "::".join(["/".join(module) + ".py", *parts[len(module) :], ""])


def _collected_file(name: str, element: Element) -> str:
    """pytest names a file that it could not collect, or skipped whole, as a module."""
    whole_file = any(child.get("message", "").startswith("collection ") for child in element)
    return name.replace(".", "/") + ".py" if whole_file else name


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:  # times in a locale's own format decide nothing
        return 0.0
    return seconds if 0 <= seconds < math.inf else 0.0


def _read_case(node_id: str, duration: float, element: Element) -> Case:
    marks = {element.get("status", "").lower(), element.get("result", "").lower()}
    final = [child for child in element if child.tag in _FINAL]
    others = [child for child in element if child.tag in _OTHER_ATTEMPTS]
    skipped = element.find("skipped")
    reason = None if skipped is None else skipped.get("message") or text_of(skipped) or None
    if not final and (marks & _FAILED or reason in _NEVER_STARTED):
        final = [Element("error" if reason else "failure", message=reason or "")]
    if not final and not others:
        outcome = Outcome.PASSED if skipped is None and not marks & _NOT_RUN else Outcome.SKIPPED
        return Case(id=node_id, outcome=outcome, duration=duration, reason=reason)

    failures = tuple(dict.fromkeys(read_failure(child, element) for child in final + others))
    if not final or any(child.tag in _BEFORE_A_PASS for child in others):
        outcome = Outcome.FAILED if final else Outcome.FLAKY
        last = Outcome.PASSED
    else:
        failed = Outcome.FAILED if any(child.tag == "failure" for child in final) else Outcome.ERROR
        outcome = last = {Kind.CRASH: Outcome.CRASHED, Kind.TIMEOUT: Outcome.TIMEOUT}.get(
            failures[0].kind, failed
        )
    attempts = (*[Attempt(Outcome.FAILED)] * len(others), Attempt(last, duration)) if others else ()
    texts = [text_of(child) or child.get("message", "") for child in final + others]
    texts += [text_of(child) for child in element if child.tag in ("system-out", "system-err")]
    return Case(
        id=node_id,
        outcome=outcome,
        kind=failures[0].kind,
        failures=failures,
        detail=_detail(texts),
        duration=duration,
        attempts=attempts,
    )


def _fold(parts: list[Case], *, retried: bool) -> Case:
    """One case for the elements of one name: attempts, a teardown's error, or namesakes."""
    failed = [part for part in parts if part.outcome in FAILING]
    failures = tuple(dict.fromkeys(failure for part in failed for failure in part.failures))
    passed = [part for part in parts if part.outcome is Outcome.PASSED]
    case = next(
        (part for part in failed if part.outcome is not Outcome.FLAKY), (failed or passed or parts)[0]
    )
    # pytest-rerunfailures writes a failed attempt as an empty element, before the last attempt's.
    earlier = next(
        (n for n, part in enumerate(parts[:-1]) if part.outcome is not Outcome.PASSED), len(parts) - 1
    )
    if retried and earlier:
        last = parts[earlier].outcome
        attempts = (*(Attempt(Outcome.FAILED, part.duration) for part in parts[:earlier]), Attempt(last))
        case = replace(case, attempts=attempts)
        if not failed:
            case, failures = replace(case, outcome=Outcome.FLAKY), (UNRECORDED,)
    return replace(
        case,
        kind=failures[0].kind if failures else None,
        failures=failures,
        detail=_detail([part.detail for part in failed]),
        duration=sum(part.duration for part in parts),
    )


def _detail(texts: list[str]) -> str:
    detail = "\n\n".join(dict.fromkeys(filter(None, texts)))
    half = _DETAIL_LIMIT // 2
    return detail if len(detail) <= _DETAIL_LIMIT else f"{detail[:half]}\n...\n{detail[-half:]}"
