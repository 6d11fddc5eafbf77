"""A suite, as pytest collects it: one function that the plugin runs for each check, device and dtype."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from everydevice.backends.device import Device
from everydevice.checks.subject import Subject
from everydevice.checks.table import CHECKS
from everydevice.errors import UsageError

DEFAULT_DTYPE = "float32"


@dataclass(frozen=True, eq=False)
class Suite:
    subject: Subject
    compiled: Callable[[str], Subject]  # under a torch.compile backend
    checks: Sequence[str] = tuple(CHECKS)
    autocast_only: frozenset[torch.dtype] = frozenset()  # named by `autocast`, and not by `dtypes`

    def checks_for(self, device: Device, dtype: torch.dtype) -> list[str]:
        checks = (name for name in self.checks if name == "autocast" or dtype not in self.autocast_only)
        return [name for name in checks if CHECKS[name].applies(self.subject, device, dtype)]

    def as_test(self, devices: Sequence[str], dtypes: Sequence[str]) -> Callable[..., None]:
        """Where it names no devices or no dtypes, those of a mark on it, its class or its module count."""
        import pytest  # subjects are also built outside pytest

        # In a class, early pytest 8 takes `request` for the instance, and later ones take `self`.
        def suite(
            self: object = None, /, *, request: object, check: str, device: torch.device, dtype: torch.dtype
        ) -> None:
            raise UsageError("only pytest can run a suite: assign it to a name such as test_op.")

        # Reports and editors are to point at the user's line.
        caller = sys._getframe()
        while caller.f_back and caller.f_globals.get("__name__", "").startswith("everydevice."):
            caller = caller.f_back
        suite.__code__ = suite.__code__.replace(
            co_filename=caller.f_code.co_filename, co_firstlineno=caller.f_lineno
        )
        suite.__module__ = caller.f_globals.get("__name__", "")
        pytest.mark.ed_suite.with_args(self)(suite)
        pytest.mark.ed_dtypes(*dtypes or [DEFAULT_DTYPE], is_default=not dtypes)(suite)
        pytest.mark.ed_devices(*devices)(suite)
        return suite
