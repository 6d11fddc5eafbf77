import re

import pytest

from everydevice.config import find_root, load_settings
from everydevice.errors import UsageError

SETTINGS = "[tool.everydevice]\ndtype = 'Half, torch.INT8 '\nledger = 'ci\\größe 1.toml'\n"
PYTEST = "[tool.pytest.ini_options]\n"


@pytest.mark.parametrize(
    "text", [SETTINGS, SETTINGS.strip(), "\N{BYTE ORDER MARK}" + SETTINGS.replace("\n", " \r\n")]
)
def test_settings_read_alike_however_they_were_saved(tmp_path, text):
    (tmp_path / "pyproject.toml").write_bytes(text.encode())
    settings = load_settings(tmp_path)
    assert settings.dtype == ("float16", "int8")
    assert settings.ledger_path(tmp_path) == tmp_path / "ci" / "größe 1.toml"


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (SETTINGS.encode("utf-16"), "line 1: not UTF-8"),
        (SETTINGS.encode("cp1252"), "line 3: not UTF-8"),
        (b"tool = 1", r"\$.tool"),
        (b"[[tool.everydevice]]", r"\$.tool.everydevice"),
        (b"[tool.everydevice", "not a valid pyproject.toml"),
        (b'[tool.everydevice]\nresults = "build\\results.jsonl"', "results: .*Write / in paths"),
        (b"[tool.everydevice]\ndurations = [1]", "durations: bad value"),
        (b"[tool.everydevice]\nshard = '3/2'", "I from 1 to N"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_are_refused_with_the_cause(tmp_path, data, said):
    (tmp_path / "pyproject.toml").write_bytes(data)
    with pytest.raises(UsageError, match=f"pyproject.toml.*{said}"):
        load_settings(tmp_path)


def test_a_root_inside_the_clone_wins_over_one_above_it(project):
    clone = project.write("clone/.git", "").parent
    assert find_root(clone) == project.root
    project.write("clone/pyproject.toml", "")
    assert find_root(clone) == clone


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": PYTEST, "a/pyproject.toml": "# tool.pytest is above\n"},
        {"pyproject.toml": PYTEST, "a/pyproject.toml": "[tool.pytest-watcher]\n"},
        {".pytest.ini": "[pytest]\n", "a/tox.ini": "[tox]\n", "a/b/setup.cfg": "[flake8]\n"},
        {"pyproject.toml": PYTEST, "a/tox.ini": "[tox]\n[pytest]\n"},
        {"setup.cfg": "[tool:pytest]\n", "a/known-failures.toml": ""},
        {"setup.py": "", "a/setup.cfg": ""},
    ],
    ids=" ".join,
)
def test_commands_find_the_root_that_pytest_finds(project, files):
    (project.root / "pytest.ini").unlink()
    for name, text in {**files, "a/b/test_it.py": ""}.items():
        project.write(name, text)
    rootdir = re.search("^rootdir: (.*)", project.pytest(cwd="a/b").stdout, re.MULTILINE)[1]
    assert str(find_root(project.root / "a" / "b")) == rootdir
