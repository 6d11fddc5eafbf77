"""docs/reference.md names the whole public interface."""

import re
from pathlib import Path

import click
import msgspec

import everydevice
from everydevice.cli import main
from everydevice.config import Settings
from everydevice.options import OPTIONS

PAGE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text(encoding="utf-8")
NAMED = set(re.findall(r"`([\w-]+)[` ]", PAGE))


def test_every_export_option_key_and_command_is_listed():
    keys = {field.encode_name for field in msgspec.structs.fields(Settings)}
    commands = main.list_commands(click.Context(main))
    due = {*everydevice.__all__, *(f"--ed-{name}" for name in OPTIONS), *(keys - OPTIONS.keys()), *commands}
    assert due - NAMED == set()


def test_every_option_has_a_key():
    assert OPTIONS.keys() <= {field.encode_name for field in msgspec.structs.fields(Settings)}
