"""The results file: a run line, a line for each case, and an end line."""

import codecs
from pathlib import Path

import msgspec

from everydevice.errors import UsageError, refuse_newer
from everydevice.model.cases import RESULTS_VERSION, Case, End, Results, Run


class _Header(msgspec.Struct, tag="run"):
    version: int


class ResultsWriter:
    """Writes each line through at once, so that a killed run leaves all that it finished."""

    def __init__(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise UsageError(f"{path}: cannot write results: {error.strerror}") from None

    def write(self, line: Run | Case | End) -> None:
        self._file.write(msgspec.json.encode(line) + b"\n")

    def close(self) -> None:
        self._file.close()


def parse_results(data: bytes, source: str) -> Results:
    first, *lines = data.removeprefix(codecs.BOM_UTF8).lstrip().split(b"\n")
    run = _parse_run(first, source)
    decoder = msgspec.json.Decoder(Case | End)
    cases: list[Case] = []
    end = None
    for number, line in enumerate(lines, start=2):
        if not line.strip():
            continue
        if end is not None:
            raise UsageError(f"{source}, line {number}: text after the end line. Keep one run to a file.")
        try:
            parsed = decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if number == len(lines) + 1 and not isinstance(error, msgspec.ValidationError):
                break  # a killed writer's last line: the run reads as incomplete
            raise UsageError(f"{source}, line {number}: not a results line: {error}") from None
        if isinstance(parsed, End):
            end = parsed
        else:
            cases.append(parsed)
    return Results(source=source, run=run, cases=cases, end=end)


def _parse_run(line: bytes, source: str) -> Run:
    if not line:
        raise UsageError(f"{source}: the file is empty. The run that should write it did not start.")
    try:
        refuse_newer(source, "results", msgspec.json.decode(line, type=_Header).version, RESULTS_VERSION)
        return msgspec.json.decode(line, type=Run)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{source}: not a results file, which starts with a run line: {error}") from None
