"""Snapshot files: their names and their format."""

import re
from collections.abc import Iterator, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from everydevice.errors import UsageError
from everydevice.model.names import DTYPES

FOLDER = "__op_trees__"
VERSION = 1

_HEADER = re.compile(r"# op tree, version (\d+)(?:, recorded on (\S+))?")
_UNSAFE = re.compile(r"[^A-Za-z0-9_.,=+\[\]-]")
_LONGEST_STEM = 120


class Variant(NamedTuple):
    """A case's device and dtype. In a file's name, None stands for any."""

    device: str | None = None
    dtype: str | None = None

    def __str__(self) -> str:
        return "-".join(filter(None, self))

    @classmethod
    def parse(cls, text: str) -> "Variant":
        first, _, second = text.partition("-")
        return cls(None, first) if first in DTYPES else cls(first or None, second or None)

    def fallbacks(self) -> Iterator["Variant"]:
        """The files that may serve this case, the most specific first."""
        return iter(dict.fromkeys((self, Variant(self.device), Variant(None, self.dtype), Variant())))


class Snapshot(NamedTuple):
    tree: str
    recorded_on: Variant  # accepting rewrites a file only in a run that includes this case


def serving(files: Mapping[Variant, object], case: Variant) -> Variant | None:
    return next((variant for variant in case.fallbacks() if variant in files), None)


def folder_of(test_file: Path) -> Path:
    return test_file.parent / FOLDER / test_file.stem


def stem_of(test: str, block: str = "") -> str:
    """A name that every file system allows, and that differs for different tests."""
    whole = test.replace("::", ".") + f".{block}" * bool(block)
    safe = _UNSAFE.sub("_", whole)[:_LONGEST_STEM]
    if safe == whole:
        return safe
    return f"{safe}~{blake2b(whole.encode(errors='backslashreplace'), digest_size=4).hexdigest()}"


def path_of(base: Path, variant: Variant) -> Path:
    return base.with_name(f"{base.name}{'@' * any(variant)}{variant}.txt")


def split_path(path: Path) -> tuple[Path, Variant]:
    stem, _, variant = path.stem.partition("@")
    return path.with_name(stem), Variant.parse(variant)


def read(path: Path) -> Snapshot:
    try:
        lines = [line.rstrip() for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: cannot be read as UTF-8 text: {error}") from None
    header = _HEADER.match(lines[0]) if lines else None
    if header and int(header[1]) > VERSION:
        raise UsageError(f"{path}: is of version {header[1]}, and this everydevice reads version {VERSION}")
    tree = "".join(f"{line}\n" for line in lines[bool(header) :])
    return Snapshot(tree, Variant.parse(header[2] or "") if header else Variant())


def write(path: Path, snapshot: Snapshot) -> None:
    origin = f", recorded on {snapshot.recorded_on}" * any(snapshot.recorded_on)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"# op tree, version {VERSION}{origin}\n{snapshot.tree}", encoding="utf-8", newline="\n")
