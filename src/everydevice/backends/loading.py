"""Runs the code that registers out-of-tree backends. Imports no torch."""

import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.metadata import EntryPoints, entry_points
from importlib.util import find_spec
from pathlib import Path
from traceback import extract_tb

from everydevice.errors import UsageError, unknown

ENTRY_POINT_GROUP = "everydevice.backends"


def installed_backends() -> EntryPoints:
    return entry_points(group=ENTRY_POINT_GROUP)


def run_setups(setups: Iterable[str], folders: Sequence[Path]) -> list[object]:
    """Import each `MODULE[:FUNCTION]`, call the function, and return what the functions returned.

    A module that is not installed is looked for in `folders`.
    """
    return [_run(setup, folders) for setup in dict.fromkeys(setups)]


def _run(setup: str, folders: Sequence[Path]) -> object:
    module_name, _, path = setup.partition(":")
    if module_name.endswith(".py") or not all(part.isidentifier() for part in module_name.split(".")):
        raise UsageError(f"backend setup {setup!r}: write MODULE[:FUNCTION], such as tools.backend:load")
    _make_importable(module_name.partition(".")[0], folders)
    try:
        target = import_module(module_name)
        for name in filter(None, path.split(".")):
            if not hasattr(target, name):
                public = [known for known in dir(target) if not known.startswith("_")]
                raise unknown("function", name, public)
            target = getattr(target, name)
        return target() if callable(target) else None
    except UsageError as error:
        raise UsageError(f"backend setup {setup!r}: {error}") from None
    except (Exception, SystemExit) as error:
        frame = extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename.startswith("<") else f" ({frame.filename}:{frame.lineno})"
        raise UsageError(f"backend setup {setup!r} raised {type(error).__name__}: {error}{place}") from error


def _make_importable(package: str, folders: Sequence[Path]) -> None:
    if package not in sys.modules and find_spec(package) is None:
        homes = [f for f in folders if (f / package).is_dir() or (f / f"{package}.py").is_file()]
        sys.path.extend(map(str, homes[:1]))
