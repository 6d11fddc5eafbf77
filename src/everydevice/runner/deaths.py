"""Reports for what a dead process could not report itself."""

import re
import signal
from dataclasses import dataclass
from typing import Any

import msgspec
import pytest

from everydevice.model.cases import Failure, Kind, Outcome
from everydevice.model.failures import MESSAGE_LIMIT
from everydevice.model.ids import CaseKey
from everydevice.runner.attempts import Reports
from everydevice.runner.blackbox import tail_of
from everydevice.runner.pool import Child

_OWN_FRAME = re.compile(r'  File ".*[/\\](_pytest|pluggy|everydevice[/\\]runner)[/\\]|Extension modules: ')
_PYTEST_TIMEOUT = re.compile(r'pytest_timeout\.py", line \d+ in timeout_timer')  # its thread method exits
_ENTRY_FRAME = re.compile(r'  File ".*[/\\]everydevice[/\\]runner[/\\](worker|link)\.py')


@dataclass(frozen=True)
class Death:
    outcome: Outcome
    cause: str  # "crashed with SIGSEGV"
    signal_name: str | None
    note: tuple[str, str]  # the kind and description of what it was trying
    stack: str
    output: list[tuple[str, str]]  # by stream

    @property
    def summary(self) -> str:
        """One line, with the innermost frame or the exception."""
        lines = [line.strip() for line in self.stack.rpartition("Current thread")[2].splitlines()]
        frames = (
            lines[-1:] if self.stack.startswith("Traceback") else [x for x in lines if x.startswith("File ")]
        )
        return self.cause + (f": {frames[0]}" if frames else "")

    def report_fields(self, subject: str, when: str) -> dict[str, Any]:
        kind, description = self.note if self.note[0] != "collector" else ("", "")
        message = f"{subject} {self.cause}"
        lines = [message]
        if kind:
            lines.append(
                f"It was on this {'example' if kind == 'example' else f'{kind} sample'}: {description}"
            )
        if self.signal_name == "SIGKILL":
            lines.append("The kernel sends SIGKILL when memory runs out.")
        if self.stack:
            lines += ["", self.stack]
        failure = Failure(
            Kind.TIMEOUT if self.outcome is Outcome.TIMEOUT else Kind.CRASH,
            message[:MESSAGE_LIMIT],
            raises=self.signal_name,
            sample=kind or None,
        )
        return {
            "longrepr": "\n".join(lines),
            "sections": [(f"Captured {name} {when}".strip(), text) for name, text in self.output if text],
            "everydevice": {"outcome": self.outcome.value, "failures": [msgspec.to_builtins(failure)]},
        }


def examine(child: Child, limit: float) -> Death:
    assert child.status is not None
    name, stack = None, tail_of(child.box.stack)
    timer_fired = child.status == 1 and _PYTEST_TIMEOUT.search(stack.rpartition("Current thread")[2])
    if timer_fired:
        cause = "ran past pytest-timeout's limit"
    elif child.hung_in:
        cause = f"ran past the limit of {limit:g} s" + " (--ed-timeout)" * (child.activity >= 0)
    elif child.status < 0:
        name = next(
            (known.name for known in signal.Signals if known == -child.status), f"signal {-child.status}"
        )
        cause = f"crashed with {name}"
    else:
        status = child.status if child.status < 256 else hex(child.status)  # Windows reports faults so
        cause = f"ended its process with exit status {status}"
    return Death(
        outcome=Outcome.TIMEOUT if child.hung_in or timer_fired else Outcome.CRASHED,
        cause=cause,
        signal_name=name,
        note=child.note,
        stack=_users_frames(stack),
        output=[("stdout", tail_of(child.box.stdout)), ("stderr", tail_of(child.box.stderr))],
    )


def _users_frames(dump: str) -> str:
    if dump.startswith("Traceback"):  # pytest itself raised
        return dump.strip()
    lines, below_tests = [], False
    for line in dump.splitlines():
        below_tests = line.startswith("  ") and (below_tests or bool(_ENTRY_FRAME.match(line)))
        if not below_tests and not _OWN_FRAME.match(line):
            lines.append(line)
    return "\n".join(lines).strip()


def complete(key: CaseKey, sent: Reports, death: Death, seconds: float) -> tuple[Reports, pytest.TestReport]:
    """A dead test's reports from setup to teardown, and the one among them that tells of its death."""
    current = sent[max((n for n, report in enumerate(sent, 1) if report.when == "teardown"), default=0) :]
    own = [report for report in current if not hasattr(report, "context")]
    past_call = any(report.when == "call" or not report.passed for report in own)
    when = "teardown" if past_call else "call"
    fields = death.report_fields("The test", when)
    fields["sections"] = [*(own[-1].sections if own else ()), *fields["sections"]]
    fatal = made_up(key, when, "failed", duration=seconds, **fields)
    before = [] if own else [made_up(key, "setup")]
    after = [] if past_call else [made_up(key, "teardown")]
    return [*sent, *before, fatal, *after], fatal


def made_up(key: CaseKey, when: Any, outcome: Any = "passed", **fields: Any) -> pytest.TestReport:
    path, _, name = key.id.partition("::")
    evidence = {"device": key.device, "dtype": key.dtype, "check": key.check} | fields.pop("everydevice", {})
    return pytest.TestReport(
        nodeid=key.id,
        location=(path, None, name.replace("::", ".")),
        keywords={},
        outcome=outcome,
        when=when,
        everydevice=evidence,
        longrepr=fields.pop("longrepr", None),
        **fields,
    )
