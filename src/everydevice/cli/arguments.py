"""Arguments and options that several commands share."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from everydevice.config import Settings, find_root, load_settings
from everydevice.errors import UsageError
from everydevice.report.escape import json_for_display

_Command = TypeVar("_Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)  # whoever opens it says what is wrong with it

files_argument = click.argument("files", metavar="FILE...", nargs=-1, required=True, type=PATH)
event_option = click.option(
    "--event",
    metavar="FILE",
    type=PATH,
    envvar="GITHUB_EVENT_PATH",
    show_envvar=True,
    help="The Actions event.",
)
history_option = click.option(
    "--history", metavar="DIR", type=PATH, help="The history folder (default: the `history` setting)."
)
ledger_option = click.option(
    "--ledger", metavar="FILE", type=PATH, help="The ledger (default: known-failures.toml in the root)."
)


def format_option(*formats: str) -> Callable[[_Command], _Command]:
    """`--format`, passed as `output_format`: text, json and any further `formats`."""
    choices = click.Choice(list(dict.fromkeys(("text", "json", *formats))), case_sensitive=False)
    return click.option("--format", "output_format", type=choices, default="text", show_default=True)


def project() -> tuple[Path, Settings]:
    """The root and settings of the project that the command runs in."""
    root = find_root(Path.cwd())
    return root, load_settings(root)


def pause_gc() -> None:
    """Until the command ends. Cases form no cycles, and searching a large run for them is slow."""
    gc.disable()
    click.get_current_context().call_on_close(gc.enable)


def history_folder(option: Path | None, settings: Settings) -> Path:
    if option is not None:
        return option
    if settings.history is None:
        raise UsageError("give --history DIR, or set `history` under [tool.everydevice].")
    return Path(settings.history)


def echo_json(value: object) -> None:
    """Print as UTF-8, whatever the terminal's encoding."""
    click.echo(msgspec.json.format(json_for_display(value)).encode())
