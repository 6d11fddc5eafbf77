"""The one way in for commands that take FILE."""

import re
from pathlib import Path

from everydevice.model.cases import Results
from everydevice.model.files import read_bytes
from everydevice.results.jsonl import parse_results
from everydevice.results.junit import parse_junit

_XML = re.compile(rb"(\xef\xbb\xbf)?\s*<|\xff\xfe<|\xfe\xff\x00<")  # in UTF-8 or UTF-16


def load_results(path: Path) -> Results:
    """Read a results file or JUnit XML."""
    return parse_file(read_bytes(path), str(path))


def parse_file(data: bytes, source: str) -> Results:
    if is_xml(data):
        return parse_junit(data, source)
    return parse_results(data, source)


def is_xml(data: bytes) -> bool:
    return _XML.match(data) is not None
