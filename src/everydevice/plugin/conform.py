"""PyTorch's catalogues as pytest cases. `everydevice conform` names this file as its tests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from everydevice.errors import UsageError, unknown
from everydevice.model.names import CHECKS, DTYPE_GROUPS, DTYPES
from everydevice.plugin import refusals
from everydevice.plugin.rerun import COMMAND
from everydevice.plugin.run_line import SCOPE
from everydevice.plugin.stash import SETTINGS

if TYPE_CHECKING:
    from everydevice.suites.catalogue.entries import Entry

ROOT_ID = "conform"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--conform-op", action="append", default=[])
    parser.addoption("--conform-module", action="append", default=[])
    parser.addoption("--conform-full", action="store_true")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    option = config.option
    config.stash[COMMAND] = _rerun
    config.stash[SCOPE] = (
        (ROOT_ID,),
        bool(option.conform_op or option.conform_module or not option.conform_full),
    )


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makemodule(module_path: Path, parent: pytest.Collector) -> pytest.Module:
    return _Catalogue.from_parent(parent, path=module_path, nodeid=ROOT_ID)


class _Catalogue(pytest.Module):
    def funcnamefilter(self, name: str) -> bool:
        return True

    def collect(self) -> Iterable[pytest.Item | pytest.Collector]:
        from everydevice.suites.catalogue.subjects import catalogue_suite

        option, settings = self.config.option, self.config.stash[SETTINGS]
        try:
            entries = _chosen(option.conform_op, option.conform_module)
        except UsageError as error:
            refusals.refuse(self.config, str(error))
        self.obj = ModuleType(ROOT_ID)
        for entry in entries:
            suite = catalogue_suite(
                entry, full=option.conform_full, every_dtype=bool(option.conform_full or settings.dtype)
            )
            claimed = entry.dtypes("cpu") | entry.dtypes("cuda")
            dtypes = [name for name in DTYPES if name in DTYPE_GROUPS["all"] or name in claimed]
            setattr(self.obj, entry.name, suite.as_test(settings.device, dtypes))
        items = list(super().collect())
        # An entry with nothing for this selection is no case, unless it was asked for by name.
        return [item for item in items if "[no-" not in item.name] or items


def _chosen(ops: Sequence[str], modules: Sequence[str]) -> list[Entry]:
    from everydevice.suites.catalogue.torch_private import module_entries, op_entries

    everything = not ops and not modules
    chosen = _matching(op_entries(), ops or ["*"], "op") if ops or everything else []
    return chosen + (_matching(module_entries(), modules or ["*"], "module") if modules or everything else [])


def _matching(entries: list[Entry], patterns: Sequence[str], what: str) -> list[Entry]:
    names = [entry.name for entry in entries]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            longer = [name for name in names if f".{pattern}." in f".{name}."]
            raise unknown(what, pattern, longer or names)
    return [entry for entry in entries if any(fnmatchcase(entry.name, pattern) for pattern in patterns)]


def _rerun(node_id: str, options: Sequence[str]) -> list[str]:
    name, _, cell = node_id.partition("::")[2].partition("[")
    if not cell.endswith("]") or cell.partition("-")[0] not in CHECKS:
        return ["everydevice", "conform", *(option.replace("--ed-", "--", 1) for option in options)]
    check, _, rest = cell[:-1].partition("-")
    device, _, dtype = rest.rpartition("-")
    is_module = name.startswith("nn.") and name[3].isupper()
    kept = [
        o.replace("--ed-", "--", 1)
        for o in options
        if not o.startswith(("--ed-device", "--ed-dtype", "--ed-check", "--ed-workers"))
    ]
    selection = [
        f"--device={device}",
        f"--{'module' if is_module else 'op'}={name}",
        f"--dtype={dtype}",
        f"--check={check}",
    ]
    return [
        "everydevice",
        "conform",
        *selection,
        *kept,
        *["--full"] * (not any(o.startswith("--sample") for o in kept)),
    ]
