"""Settings: `[tool.everydevice]` in pyproject.toml, overridden by options."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from everydevice.errors import UsageError, unknown
from everydevice.model.names import expand_checks, expand_dtypes, split_names
from everydevice.options import LEDGER_NAME

_ROOT_MARKERS = ("pytest.toml", "pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg", LEDGER_NAME)
_LISTS = ("device", "dtype", "check", "setup")
_PATHS = ("results", "ledger", "history")


class Settings(msgspec.Struct, frozen=True, kw_only=True, rename="kebab"):
    """None and () mean "not given". Paths are absolute."""

    device: tuple[str, ...] = ()  # as typed: only the loaded backends can tell which are valid
    dtype: tuple[str, ...] = ()  # groups expanded
    check: tuple[str, ...] = ()
    sample: str | None = None
    setup: tuple[str, ...] = ()
    mode: str = "eager"
    seed: int = 0
    workers: Annotated[int, Meta(ge=0)] | Literal["auto"] | None = None
    start: Literal["auto", "fork", "spawn"] = "auto"
    timeout: Annotated[float, Meta(gt=0)] | None = None
    retries: Annotated[int, Meta(ge=0)] | None = None
    repeat: Annotated[int, Meta(ge=1)] = 1
    shard: tuple[int, int] | None = None
    durations: tuple[str, ...] = ()
    results: str | None = None
    job: str | None = None
    commit: str | None = None
    ledger: str | None = None
    run_skipped: bool = False
    accept_trees: bool = False
    history: str | None = None
    trunk: str | None = None
    jobs: dict[str, dict[str, Any]] = {}

    def ledger_path(self, root: Path) -> Path:
        return Path(self.ledger) if self.ledger else root / LEDGER_NAME


def find_root(start: Path) -> Path:
    """The project's root, for commands, which have no pytest to ask."""
    folders = (start, *start.parents)
    return next((f for f in folders if any((f / name).is_file() for name in _ROOT_MARKERS)), start)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: cannot be read as UTF-8 TOML: {error}") from None


def load_settings(root: Path, options: Mapping[str, Any] | None = None, cwd: Path | None = None) -> Settings:
    """Paths in the file are relative to the file, and paths in `options` to `cwd`."""
    values: dict[str, Any] = {}
    for folder in (root, *root.parents):
        path = folder / "pyproject.toml"
        if path.is_file():
            table = read_toml(path).get("tool", {}).get("everydevice", {})
            values |= _checked(table, folder, f"{path}: [tool.everydevice] ")
            break
    values |= _checked(options or {}, cwd or Path.cwd(), "--ed-")
    return Settings(**values)


def _checked(table: Mapping[str, Any], folder: Path, origin: str) -> dict[str, Any]:
    fields = {field.encode_name: field for field in msgspec.structs.fields(Settings)}
    values = {}
    for key, value in table.items():
        field = fields.get(key.replace("_", "-"))
        if field is None:
            raise unknown("key", key, fields, where=origin.strip())
        try:
            values[field.name] = msgspec.convert(_parsed(key, value, folder), field.type, strict=False)
        except (UsageError, msgspec.ValidationError, TypeError) as error:
            raise UsageError(f"{origin}{key}: bad value {value!r}: {error}") from None
    return values


def _parsed(key: str, value: Any, folder: Path) -> Any:
    if key in _LISTS:
        names = split_names(msgspec.convert(value, str | list[str]))
        if not names:
            raise UsageError("it names nothing")
        expand = {"dtype": expand_dtypes, "check": expand_checks}.get(key)
        return expand(names) if expand else names
    if key in _PATHS:
        return str(folder / Path(value).expanduser())
    if key == "durations":
        return [str(folder / name) for name in ([value] if isinstance(value, str) else value)]
    if key == "workers":
        if not re.fullmatch(r"\d+|auto", str(value).lower()):
            raise UsageError("write a number, or auto")
        return int(value) if str(value).isdigit() else "auto"
    if key == "shard":
        match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", str(value))
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError("write I/N with I from 1 to N, such as 1/4")
        return int(match[1]), int(match[2])
    return value
