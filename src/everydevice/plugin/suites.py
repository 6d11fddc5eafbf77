"""Runs a suite's cases. The suites themselves know nothing of pytest's reports."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from everydevice.model.cases import CaseFailure, Outcome
from everydevice.model.ids import bare_id
from everydevice.plugin import expectations, matrix
from everydevice.plugin.evidence import EXTRA
from everydevice.plugin.rerun import rerun_command
from everydevice.plugin.stash import KEY, SETTINGS

if TYPE_CHECKING:
    from everydevice.checks.bench import Bench
    from everydevice.checks.driver import Report
    from everydevice.suites.suite import Suite


def register(config: pytest.Config) -> None:
    config.pluginmanager.register(_Suites(config), "everydevice-suites")


class SuiteFailure(CaseFailure, pytest.fail.Exception):  # type: ignore[misc, name-defined]
    """Shown without a traceback, which would be all ours."""

    __module__ = "builtins"  # or pytest prints its whole path

    def __init__(self, failure: CaseFailure) -> None:
        super().__init__(str(failure))
        self.failures, self.msg, self.pytrace = failure.failures, str(failure), False


def skip_at_item(reason: str) -> BaseException:
    return pytest.skip.Exception(reason, _use_item_location=True)


class _Suites:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, config.stash[SETTINGS]
        self._latest: tuple[object, Bench] | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        __tracebackhide__ = True
        key = pyfuncitem.stash.get(KEY, None)
        mark = pyfuncitem.get_closest_marker("ed_suite") if key and key.check else None
        if key is None or key.check is None or mark is None:
            return None
        from everydevice.checks.driver import run_check

        skipped = expectations.skipped_samples(pyfuncitem)
        bench = self._bench(pyfuncitem, mark.args[0])
        self._conclude(
            pyfuncitem, run_check(bench, key.check, only=self._settings.sample, skipped_kinds=skipped)
        )
        return True

    def _bench(self, item: pytest.Function, suite: Suite) -> Bench:
        """A suite's checks follow each other, and share their samples and reference results."""
        from everydevice.checks.bench import Bench
        from everydevice.samples.sample import seed_from

        key, device = item.stash[KEY], matrix.device_of(item)
        assert device is not None
        identity = (suite, device, key.dtype)
        mode = self._settings.mode
        if self._latest is None or self._latest[0] != identity or mode != "eager":
            # Every check and device sees the same values, so that their results can be compared.
            name = bare_id(key.id, key.device, key.dtype, key.check).partition("::")[2]
            subject = suite.subject if mode == "eager" else suite.compiled(mode)
            dtype = item.callspec.params["dtype"]
            seed = seed_from(self._settings.seed, name, key.dtype)
            self._latest = identity, Bench(subject, device, dtype, seed, self._announce)  # type: ignore[arg-type]
        return self._latest[1]

    def _announce(self, kind: str, description: str) -> None:
        self._config.hook.pytest_everydevice_sample(kind=kind, description=description)

    def _conclude(self, item: pytest.Function, report: Report) -> None:
        __tracebackhide__ = True
        extra = item.stash[EXTRA] = {
            "judged": report.judged,
            "left_out": report.left_out.total(),
            "notes": list(report.notes),
        }

        def rerun(sample: str) -> str:
            return rerun_command(self._config, item.nodeid, f"--ed-sample={sample}")

        if report.findings:
            extra["rerun"] = rerun(report.groups[0][0].sample.name)
            raise SuiteFailure(report.failure(lambda sample: rerun(sample.name)))
        if report.not_applicable:
            raise skip_at_item(report.not_applicable)
        if not report.informative:
            extra["outcome"] = Outcome.INCONCLUSIVE.value
            raise skip_at_item(f"inconclusive: {report.why_inconclusive}")
