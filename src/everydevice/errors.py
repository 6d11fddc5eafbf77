"""The error for bad usage or input, and the wordings that many modules share."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """The user's arguments or files are wrong. The message names the cause and the fix."""


def nearest(name: str, valid: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(valid), n=1, cutoff=0.4)), None)


def unknown(what: str, name: object, valid: Iterable[str], *, where: str = "") -> UsageError:
    choices = list(valid)
    guess = nearest(str(name), choices)
    message = f"{where}: unknown {what} {name!r}." if where else f"unknown {what} {name!r}."
    if guess:
        message += f" Did you mean {guess!r}?"
    if 0 < len(choices) <= 40:
        message += f" Valid: {', '.join(choices)}."
    return UsageError(message)


def refuse_newer(where: object, what: str, version: int, newest: int) -> None:
    """For a stored format's version. `where` names the file."""
    if version > newest:
        raise UsageError(
            f"{where}: {what} version {version} is newer than this everydevice reads ({newest}). "
            "Upgrade everydevice."
        )
