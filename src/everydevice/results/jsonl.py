"""The results file: a run line, a line for each case, and an end line."""

import codecs
import io
from pathlib import Path

import msgspec

from everydevice.errors import UsageError, refuse_newer
from everydevice.model.cases import RESULTS_VERSION, Case, End, Results, Run
from everydevice.model.files import decoded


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
    file = io.BytesIO(data.removeprefix(codecs.BOM_UTF8))
    lines = ((number, line) for number, line in enumerate(file, start=1) if not line.isspace())
    run = _parse_run(next(lines, (0, b""))[1], source)
    decoder = msgspec.json.Decoder(Case | End | Run)
    cases: list[Case] = []
    end = None
    for number, line in lines:
        if end is not None:
            raise UsageError(f"{source}, line {number}: text after the end line. Keep one run to a file.")
        try:
            parsed = decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if not line.endswith(b"\n") and not isinstance(error, msgspec.ValidationError):
                break  # a killed writer's last line: the run reads as incomplete
            raise UsageError(f"{source}, line {number}: not a results line: {error}") from None
        if isinstance(parsed, Case):
            cases.append(parsed)
        elif isinstance(parsed, End):
            end = parsed
        else:
            raise UsageError(f"{source}, line {number}: a second run line. Keep one run to a file.")
    return Results(source=source, run=run, cases=cases, end=end)


def _parse_run(line: bytes, source: str) -> Run:
    if not line:
        raise UsageError(f"{source}: the file is empty. The run that should write it did not start.")
    text = decoded(line, source)
    try:
        refuse_newer(source, "results", msgspec.json.decode(text, type=_Header).version, RESULTS_VERSION)
    except (msgspec.DecodeError, RecursionError):
        raise UsageError(
            f"{source}: not a results file or JUnit XML. A results file starts with a whole line of JSON: "
            '{"type": "run", "version": 1, ...}'
        ) from None
    try:
        run = msgspec.json.decode(text, type=Run)
    except msgspec.DecodeError as error:
        raise UsageError(f"{source}: its run line is damaged: {error}") from None
    if (shard := run.selection.shard) and not 1 <= shard[0] <= shard[1]:
        raise UsageError(f"{source}: its run line is damaged: there is no shard {shard[0]}/{shard[1]}.")
    return run
