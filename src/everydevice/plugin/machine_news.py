"""Carries what collection found to the process that reports, which under xdist is another."""

from collections.abc import Generator, Mapping
from typing import Any, NoReturn

import pytest

from everydevice.plugin.evidence import evidence_of
from everydevice.plugin.stash import PROBLEMS


def register(config: pytest.Config) -> None:
    config.pluginmanager.register(_Listener(config), "everydevice-news-listener")


def announce(
    config: pytest.Config, hardware: Mapping[str, str], missing: Mapping[str, str], problem: str | None
) -> None:
    config.hook.pytest_everydevice_machine(hardware=hardware, missing=missing)
    news: dict[str, Any] = {"problem": problem} if problem else {}
    if hasattr(config, "workerinput"):
        news["machine"] = {"hardware": dict(hardware), "missing": dict(missing)}
    if news:
        config.pluginmanager.register(_Sender(config, news))


def refuse(config: pytest.Config, message: str) -> NoReturn:
    """End the run during collection, as bad usage."""
    if hasattr(config, "workerinput"):  # xdist drops a worker's usage errors
        config.hook.pytest_collectreport(report=pytest.CollectReport("", "failed", message, []))
    raise pytest.UsageError(message) from None


class _Sender:
    """Writes on the reports of this process's first test."""

    def __init__(self, config: pytest.Config, news: dict[str, Any]) -> None:
        self._config = config
        self._news = news

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        evidence_of(report)  # which wakes the plugin in xdist's controller, in time for the next report
        report.__dict__["everydevice_news"] = self._news
        if report.when == "teardown":
            self._config.pluginmanager.unregister(self)
        return report


class _Listener:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._heard_of_machine = hasattr(config, "workerinput")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        news = report.__dict__.get("everydevice_news")
        if news is None:
            return
        if "machine" in news and not self._heard_of_machine:
            self._heard_of_machine = True
            self._config.hook.pytest_everydevice_machine(**news["machine"])
        problems = self._config.stash.setdefault(PROBLEMS, [])
        if "problem" in news and news["problem"] not in problems:
            problems.append(news["problem"])
