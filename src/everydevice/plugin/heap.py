"""Keeps the garbage collector from searching torch and the collected tests, which live for the whole run."""

import atexit
import gc

import pytest

_YOUNG_OBJECTS = 200_000


def register(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("everydevice-heap"):
        config.pluginmanager.register(_Heap(), "everydevice-heap")


class _Heap:
    def __init__(self) -> None:
        self._thresholds = gc.get_threshold()
        atexit.register(_thaw_for_nanobind)
        gc.freeze()
        gc.set_threshold(max(_YOUNG_OBJECTS, self._thresholds[0]), *self._thresholds[1:])

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        gc.freeze()
        gc.set_threshold(*self._thresholds)

    def pytest_unconfigure(self) -> None:
        """The supervisor finishes no collection, and so piles up its reports at the high threshold too."""
        gc.set_threshold(*self._thresholds)


def _thaw_for_nanobind() -> None:
    """Its extensions, such as Triton's, list frozen objects as leaks. Other runs keep their quick exit."""
    if any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.unfreeze()
