"""Decides whether the supervisor runs the tests, and connects it to the other features."""

import pytest

from everydevice.plugin.stash import SETTINGS
from everydevice.runner.roles import LINK, runs_tests, uses_xdist


def register(config: pytest.Config) -> None:
    pass


def is_supervised(config: pytest.Config) -> bool:
    """Whether a crash or a hang is survived. True in the supervisor and in its workers."""
    if config.pluginmanager.has_plugin(LINK):
        return True
    settings = config.stash[SETTINGS]
    given = (settings.workers, settings.timeout, settings.retries)
    asked = settings.run_skipped or any(value is not None for value in given)
    debugging = config.getoption("usepdb", False) or config.getoption("trace", False)
    return asked and settings.workers != 0 and runs_tests(config) and not debugging and not uses_xdist(config)
