"""The one way in for commands that take FILE."""

from pathlib import Path

from everydevice.errors import UsageError
from everydevice.model.cases import Results
from everydevice.results.jsonl import parse_results


def load_results(path: Path) -> Results:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    return parse_results(data, str(path))
