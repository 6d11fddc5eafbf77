"""Points the garbage collector at what tests leave behind, and away from torch and the collected tests."""

import atexit
import gc
import sys
from time import monotonic

import pytest

_YOUNG_OBJECTS = 200_000
_SWEEP_SHARE = 0.02  # of the run's time, at most


def register(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("everydevice-heap"):
        config.pluginmanager.register(_Heap(), "everydevice-heap")


class _Heap:
    def __init__(self) -> None:
        self._thresholds = gc.get_threshold()
        self._littered = False
        self._next_sweep = 0.0
        atexit.register(_thaw_for_nanobind)
        gc.freeze()
        gc.set_threshold(max(_YOUNG_OBJECTS, self._thresholds[0]), *self._thresholds[1:])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        gc.freeze()
        gc.set_threshold(*self._thresholds)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo is not None:
            self._littered = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """A test that raised leaves its frames in a cycle, and Python takes no account of a tensor's size."""
        if not self._littered or not gc.isenabled() or monotonic() < self._next_sweep:
            return
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):  # as pytest is about to
            vars(sys).pop(name, None)
        started = monotonic()
        gc.collect()
        self._littered, self._next_sweep = False, started + (monotonic() - started) / _SWEEP_SHARE

    def pytest_unconfigure(self) -> None:
        """The supervisor finishes no collection, and so piles up its reports at the high threshold too."""
        gc.set_threshold(*self._thresholds)


def _thaw_for_nanobind() -> None:
    """Its extensions, such as Triton's, list frozen objects as leaks. Other runs keep their quick exit."""
    if any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.unfreeze()
