"""The one way in for commands that take FILE."""

import codecs
import os
import re
from pathlib import Path
from typing import TypeVar

import msgspec

from everydevice.errors import UsageError
from everydevice.model.cases import Results
from everydevice.results.jsonl import parse_results
from everydevice.results.junit import parse_junit

MAX_BYTES = 1 << 30
_XML = re.compile(rb"(\xef\xbb\xbf)?\s*<|\xff\xfe<|\xfe\xff\x00<")
_T = TypeVar("_T")


def load_results(path: Path) -> Results:
    """Read a results file or JUnit XML."""
    return parse_file(read_file(path), str(path))


def parse_file(data: bytes, source: str) -> Results:
    if is_xml(data):
        return parse_junit(data, source)
    return parse_results(data, source)


def is_xml(data: bytes) -> bool:
    return _XML.match(data) is not None


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            data = b"" if size > MAX_BYTES else file.read(-1 if size else MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    if max(size, len(data)) > MAX_BYTES:
        raise UsageError(
            f"{path}: larger than the limit of {MAX_BYTES >> 30} GiB. Split the run into shards."
        )
    return data


def read_json(path: Path, schema: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(read_file(path).removeprefix(codecs.BOM_UTF8), type=schema)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not {what}: {error}") from None
