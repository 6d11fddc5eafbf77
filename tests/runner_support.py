"""What the runner's tests share."""

import json
import time

import psutil

RESULTS = "--ed-results=results.jsonl"
STARTS = ("fork", "spawn")


def supervised(project, start, *args, workers=1, **kwargs):
    return project.pytest(f"--ed-workers={workers}", f"--ed-start={start}", RESULTS, *args, **kwargs)


def outcomes(project):
    return {name: case["outcome"] for name, case in project.cases().items()}


def lines(project):
    return [json.loads(line) for line in (project.root / "results.jsonl").read_bytes().splitlines()]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    """The live processes that a run in `folder` has started."""
    found = psutil.process_iter(["cwd", "status"])
    return [p for p in found if p.info["cwd"] == str(folder) and p.info["status"] != psutil.STATUS_ZOMBIE]
