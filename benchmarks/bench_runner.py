"""The supervisor beside xdist and pytest-zygote, with two workers each. BENCH_SCALE=0.1 runs a tenth."""

import os
import re
import sys
import time
from unittest import mock

import psutil

from benchmarks.harness import Figure, pytest, side_by_side

SCALE = float(os.environ.get("BENCH_SCALE", "1"))
OURS = ("--ed-workers=2", "--ed-results=results.jsonl")
PER_FILE = 100

TORCH_TESTS = """
import ctypes, pytest, torch

@pytest.mark.parametrize("n", range({count}))
def test_op(n):
    if n == 50:
        ctypes.string_at(0)
    x = torch.randn(16, 16)
    assert torch.allclose(x.softmax(-1).sum(-1), torch.ones(16))
"""
SMALL_TESTS = """
import pytest

@pytest.mark.parametrize("n", range({count}))
def test_small(n):
    assert {claim}
"""
# As on Windows and macOS: tests that prepare torch's import keep it from being imported once for all.
COLD = "import os; os.environ['BEFORE_TORCH'] = '1'\n"


def figures(folder):
    # Or whichever runs first is timed deleting the temporary folders of this machine's earlier pytest runs.
    with mock.patch.dict(os.environ, PYTEST_DEBUG_TEMPROOT=str(folder)):
        yield from crashes(folder)
        yield from small_tests(folder)
        yield from broken_build(folder)


def project(folder, tests, source, **fields):
    folder.mkdir()
    for number in range(tests // PER_FILE):
        (folder / f"test_{number}.py").write_text(source.format(count=PER_FILE, **fields))
    # Every contender finds the rewritten modules cached.
    pytest(folder, "--collect-only", env={"PYTHONDONTWRITEBYTECODE": ""})()
    return folder


def counted(call, passed, failed=0):
    """A runner that drops tests is not faster."""

    def checked():
        counts = {word: int(n) for n, word in re.findall(r"(\d+) (passed|failed)", call().splitlines()[-1])}
        if (counts.get("passed", 0), counts.get("failed", 0)) != (passed, failed):
            raise RuntimeError(f"expected {passed} passed and {failed} failed, not {counts}")

    return checked


def crashes(folder):
    tests = int(2000 * SCALE)
    warm = project(folder / "crashes", tests, TORCH_TESTS)
    cold = project(folder / "cold", tests, COLD + TORCH_TESTS)
    calls = (
        pytest(warm, *OURS, status=(1,)),
        pytest(warm, *OURS, "--ed-start=spawn", status=(1,)),
        pytest(cold, *OURS, "--ed-start=spawn", status=(1,)),
        pytest(cold, *OURS, "--ed-start=spawn", "--ed-retries=0", status=(1,)),
        pytest(warm, "-n2", "--max-worker-restart=999", plugins=["xdist"], status=(1,)),
    )
    crashing = tests // PER_FILE
    checked = [counted(call, tests - crashing, crashing) for call in calls]
    fork, spawn, slow, unretried, xdist = side_by_side(*checked, rounds=1)
    name = f"{tests:,} torch tests, {crashing} segfault"
    yield Figure(f"{name}, fork", fork, "xdist", xdist, faster=10)
    yield Figure(f"{name}, spawn", spawn, "xdist", xdist, faster=2)
    yield Figure(f"{name}, spawn with torch imported by each worker", slow, "xdist", xdist)
    yield Figure(f"{name}, the same with no retry, as in xdist", unretried, "xdist", xdist)


def small_tests(folder):
    tests = int(20_000 * SCALE)
    small = project(folder / "small", tests, SMALL_TESTS, claim="n >= 0")
    calls = (
        pytest(small, *OURS),
        pytest(small, "-n2", plugins=["xdist"]),
        pytest(small, "--workers=2", plugins=["zygote"]),
    )
    ours, xdist, zygote = side_by_side(*(counted(call, tests) for call in calls), rounds=2)
    yield Figure(f"{tests:,} small tests", ours, "xdist", xdist, faster=2)
    yield Figure(f"{tests:,} small tests", ours, "pytest-zygote", zygote, faster=1)
    large = project(folder / "large", 10 * tests, SMALL_TESTS, claim="n >= 0")
    (seconds, memory), (tenth_seconds, tenth_memory) = cost(large), cost(small)
    yield Figure(f"{10 * tests:,} small tests", seconds, f"{tests:,}", tenth_seconds, within=12)
    yield Figure(f"{10 * tests:,} small tests", memory, f"{tests:,}", tenth_memory, within=12, unit="MiB")


def cost(folder):
    """Seconds, and the peak memory of all processes, counting shared pages once."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "pytest", "-q", "-p", "everydevice", *OURS]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    with (folder / "log").open("w") as log:
        run = psutil.Popen(command, cwd=folder, env=environment, stdout=log)
        while run.poll() is None:
            try:
                family = [run, *run.children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in family))
                run.wait(1)
            except psutil.Error:
                continue
    if "failed" in (summary := (folder / "log").read_text().splitlines()[-1]) or "passed" not in summary:
        raise RuntimeError(summary)
    return time.perf_counter() - started, peak / 2**20


def broken_build(folder):
    tests = int(1000 * SCALE)
    broken = project(folder / "broken", tests, SMALL_TESTS, claim="n < 0")
    calls = (pytest(broken, *OURS, status=(1,)), pytest(broken, "-n2", plugins=["xdist"], status=(1,)))
    ours, xdist = side_by_side(*(counted(call, 0, tests) for call in calls), rounds=2)
    yield Figure(f"{tests:,} tests that all fail, with retries", ours, "xdist, with none", xdist)
