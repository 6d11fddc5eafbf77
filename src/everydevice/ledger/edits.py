"""Changes to the ledger: collected as `Edit`s, shown as a `Draft`'s diff, then saved.

draft = draft_edits(ledger, [Edit(None, (new_rule,)), Edit(stale_rule, ())])
print(draft.diff())
draft.save()
"""

import codecs
import difflib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import tomlrt

from everydevice.errors import UsageError
from everydevice.ledger.file import LEDGER_VERSION, Ledger, decoded, parse_ledger, read_bytes
from everydevice.ledger.patterns import normalised
from everydevice.ledger.rules import Rule
from everydevice.ledger.schema import table_of
from everydevice.model.names import DEVICE_GROUPS, DEVICES

_PATTERN_KEYS = ("tests", "except")


class Edit(NamedTuple):
    """Adds entries (no `old`), removes one (no `new`), or puts others in one's place."""

    old: Rule | None  # one of the ledger's own rules, in at most one edit
    new: tuple[Rule, ...]


@dataclass(frozen=True)
class Draft:
    before: Ledger
    after: Ledger

    @property
    def changed(self) -> bool:
        return self.after.data != self.before.data

    def diff(self) -> str:
        old, new = (decoded(side.data, side.path).splitlines() for side in (self.before, self.after))
        name = self.before.path.name
        return "\n".join(difflib.unified_diff(old, new, name, name, lineterm=""))

    def save(self) -> None:
        """Replace the file in one step, unless someone else has changed it since it was read."""
        if not self.changed:
            return
        from filelock import FileLock  # slow to import

        path = self.before.path.resolve()  # a link stays a link
        # A lock's file stays behind, so one serves all of a user's ledgers. It is held only for a write.
        user = "" if sys.platform == "win32" else os.getuid()  # Windows has a temporary folder for each
        lock = Path(tempfile.gettempdir(), f"everydevice-ledgers{user}.lock")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):
                if read_bytes(path, missing_ok=True) != self.before.data:
                    raise UsageError(
                        f"{path} changed while this command ran, and was left alone. Run it again."
                    )
                _replace(path, self.after.data)
        except OSError as error:
            raise UsageError(f"{path}: cannot be written, and was left alone: {error.strerror}") from None


def draft_edits(ledger: Ledger, edits: Iterable[Edit]) -> Draft:
    """The ledger as the edits would leave it. Whatever they do not touch keeps its bytes."""
    edits = list(edits)
    places: list[list[Rule]] = [[rule] for rule in ledger.rules]
    for edit in edits:
        if edit.old is not None:
            places[edit.old.number - 1] = list(edit.new)
    added = _merge_into(places, [rule for edit in edits if edit.old is None for rule in edit.new])
    if not added and places == [[rule] for rule in ledger.rules]:
        return Draft(ledger, ledger)

    text = decoded(ledger.data, ledger.path)
    document = tomlrt.loads(text)
    document.setdefault("version", LEDGER_VERSION)
    _declare_backends(document, ledger, [rule for edit in edits for rule in edit.new])
    if not ledger.rules:
        document["known"] = tomlrt.AoT([])
    elif not isinstance(document["known"], tomlrt.AoT):
        document.promote_array("known")
    entries = document.aot("known")
    for rule in added:
        _insert(entries, len(entries), rule)
    for index in reversed(range(len(places))):
        _rewrite(document, index, ledger.rules[index], places[index])
    if not entries:
        del document["known"]
    mark = codecs.BOM_UTF8 if ledger.data.startswith(codecs.BOM_UTF8) else b""
    return Draft(ledger, parse_ledger(mark + tomlrt.dumps(document).encode(errors="replace"), ledger.path))


def _merge_into(places: list[list[Rule]], additions: list[Rule]) -> list[Rule]:
    """An addition joins an entry that differs from it only in its tests. Returns the others."""
    added: list[Rule] = []
    homes = {replace(rule, tests=()): (place, at) for place in places for at, rule in enumerate(place)}
    for rule in additions:
        place, at = homes.setdefault(replace(rule, tests=()), (added, len(added)))
        if at == len(place):
            place.append(rule)
        else:
            place[at] = replace(place[at], tests=tuple(dict.fromkeys((*place[at].tests, *rule.tests))))
    return added


def _declare_backends(document: tomlrt.Document, ledger: Ledger, rules: list[Rule]) -> None:
    named = {device for rule in rules for device in rule.devices}
    if backends := sorted(named.difference(DEVICES, DEVICE_GROUPS, ledger.backends)):
        document.setdefault("backends", [])
        document.array("backends").extend(backends)


def _rewrite(document: tomlrt.Document, index: int, old: Rule, new: list[Rule]) -> None:
    entries = document.aot("known")
    if not new:
        _remove(document, index)
        return
    for rule in reversed(new[1:]):
        _insert(entries, index + 1, rule)
    if new[0] == old:
        return
    entry, before, after = entries[index], table_of(old), table_of(new[0])
    for key in before.keys() - after.keys():
        del entry[key]
    for key, value in after.items():
        if value == before.get(key):
            continue
        if key in _PATTERN_KEYS and isinstance(entry.get(key), list):
            _update_patterns(entry.array(key), value)
        else:
            entry[key] = _laid_out(key, value)


def _remove(document: tomlrt.Document, index: int) -> None:
    """The comment on top of an entry goes with it. One set apart by a blank line is a heading, and stays."""
    entries = document.aot("known")
    above = entries[index].header_leading_block
    kept = above[: len(above) - len(entries[index].header_leading_comments)]
    del entries[index]
    if not any(kept):
        return
    if index < len(entries):
        below = entries[index].header_leading_block
        entries[index].header_leading_block = kept + (below[1:] if below[:1] == (None,) else below)
    else:
        document.epilogue = kept[:-1] + document.epilogue


def _update_patterns(array: tomlrt.Array, patterns: list[str]) -> None:
    """Item by item, so that the comments beside those that stay survive."""
    wanted, present = set(patterns), [normalised(pattern) for pattern in array]
    for index in reversed(range(len(present))):
        if present[index] not in wanted:
            del array[index]
    wanted.difference_update(present)
    array.extend(pattern for pattern in patterns if pattern in wanted)
    if wanted and len(array) > 1 and not array.multiline:
        array.set_multiline(multiline=True)


def _insert(entries: tomlrt.AoT, index: int, rule: Rule) -> None:
    entries.insert(index, {key: _laid_out(key, value) for key, value in table_of(rule).items()})
    if re.search(r'[\\"]', rule.reason + (rule.match or "")):  # these read better in single quotes
        entries[index].format(options=tomlrt.FormatOptions(quote_style=tomlrt.QuoteStyle.DOUBLE, indent=4))
    entries[index].header_leading_block = (None,)


def _laid_out(key: str, value: Any) -> Any:
    """A test to a line, so that diffs and merges are by test."""
    return tomlrt.Array(value, multiline=len(value) > 1) if key in _PATTERN_KEYS else value


def _replace(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
