import pytest

from everydevice.errors import UsageError
from everydevice.model.files import GIB
from everydevice.results.load import load_results, parse_file

RUN = b'{"type": "run", "version": 1}\n'
CASE = '{"type": "case", "id": "test_é", "outcome": "passed"}\n'.encode()
END = b'{"type": "end"}\n'


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + RUN + CASE + END,
        (RUN + CASE + END).replace(b"\n", b"\r\n"),
        b"\n" + RUN + b" \n" + CASE + END + b"\n\n",
        RUN + CASE + END.strip(),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(data):
    assert parse_file(data, "r") == parse_file(RUN + CASE + END, "r")


def test_a_file_cut_anywhere_is_never_a_complete_run():
    data = RUN + CASE * 2 + END.strip()
    for size in range(len(RUN), len(data)):
        assert not parse_file(data[:size], "r").complete


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b" \n", "r: the file is empty"),
        (CASE + END, "r: not a results file or JUnit XML"),
        ((RUN + END).decode().encode("utf-16"), "r, line 1: not UTF-8 text"),
        (RUN[:20], "r: not a results file or JUnit XML"),
        (b'{"x": ' + b"[" * 100_000, "r: not a results file or JUnit XML"),
        (b'{"type": "run", "version": 2, "job": 7}', "r: results version 2 is newer"),
        (b'{"type": "run", "version": 1, "job": 7}', r"r: its run line is damaged.*\$.job"),
        (b'{"type": "run", "version": 1, "selection": {"shard": [1, 0]}}', "there is no shard 1/0"),
        (b"\n\n" + RUN + CASE[:20] + b"\n" + END, "r, line 4: not a results line"),
        (RUN + CASE.replace(b"passed", b"fine") + END, "r, line 2: .*'fine'"),
        (RUN + CASE + RUN + CASE + END, "r, line 3: a second run line"),
        (RUN + END + CASE, "r, line 3: text after the end line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_file_and_the_cause(data, said):
    with pytest.raises(UsageError, match=said):
        parse_file(data, "r")


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "r.jsonl").open("wb") as file:
        file.truncate(GIB + 1)
    with pytest.raises(UsageError, match=r"r\.jsonl: larger than the limit of 1 GiB"):
        load_results(path)
