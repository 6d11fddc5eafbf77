"""Write a PyTorch test once, run it on every device, and trust the answer.

PYTEST_DONT_REWRITE: workers import this package before pytest starts, which would otherwise warn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from everydevice.errors import UsageError as UsageError

# Exports load on first use: pytest imports this package in every run, and torch takes seconds.
_HOMES = {
    "UsageError": "errors",
    "assert_close": "compare.close",
    "call": "samples.spec",
    "devices": "plugin.marks",
    "dtypes": "plugin.marks",
    "error": "suites.keywords",
    "module_suite": "suites.modules",
    "op_suite": "suites.ops",
    "size": "samples.spec",
    "skip": "plugin.rule_marks",
    "xfail": "plugin.rule_marks",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'everydevice' has no attribute {name!r}")
    return getattr(import_module(f"everydevice.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
