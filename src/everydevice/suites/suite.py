"""A suite, as pytest collects it: one function that the plugin runs for each check, device and dtype."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from everydevice.backends.device import Device
from everydevice.checks.subject import Subject
from everydevice.checks.table import CHECKS
from everydevice.errors import UsageError


@dataclass(frozen=True, eq=False)
class Suite:
    subject: Subject
    compiled: Callable[[str], Subject]  # under a torch.compile backend
    checks: Sequence[str] = tuple(CHECKS)

    def checks_for(self, device: Device, dtype: torch.dtype) -> list[str]:
        return [name for name in self.checks if CHECKS[name].applies(self.subject, device, dtype)]

    def as_test(self, devices: Sequence[str], dtypes: Sequence[str]) -> Callable[..., None]:
        def suite(check: str, device: torch.device, dtype: torch.dtype) -> None:
            raise UsageError(
                "a suite is run by pytest, with the everydevice plugin: assign it to a name such as test_op."
            )

        test: Any = suite
        for mark in (
            pytest.mark.ed_suite.with_args(self),
            pytest.mark.ed_dtypes(*dtypes),
            pytest.mark.ed_devices(*devices),
        ):
            test = mark(test)
        return test  # type: ignore[no-any-return]
