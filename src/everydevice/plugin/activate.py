"""Reads the settings and registers the features."""

from collections.abc import Mapping
from typing import Any

import pytest

from everydevice.config import load_settings
from everydevice.errors import UsageError
from everydevice.plugin import (
    evidence,
    expectations,
    hooks,
    matrix,
    recorder,
    suites,
    summary,
    supervision,
    trees,
)
from everydevice.plugin.stash import SETTINGS


def activate(
    config: pytest.Config, options: Mapping[str, Any], first_report: pytest.TestReport | None
) -> None:
    if SETTINGS in config.stash:
        return
    try:
        config.stash[SETTINGS] = load_settings(config.rootpath, options, config.invocation_params.dir)
        config.pluginmanager.add_hookspecs(hooks)
        for feature in (evidence, matrix, suites, expectations, recorder, summary, trees, supervision):
            feature.register(config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if first_report is not None:
        config.stash[recorder.RECORDER].pytest_runtest_logreport(first_report)
