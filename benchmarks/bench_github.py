"""`plan`, `comment` and `bot`, against the fake server of the tests."""

import json
import sys
from pathlib import Path

from benchmarks.harness import Figure, python, side_by_side

# The least that any Python client must do: start, and make as many requests.
BARE = """
import os, sys, httpx
with httpx.Client() as client:
    for _ in range(int(sys.argv[1])):
        client.get(os.environ["GITHUB_API_URL"] + "/user", headers={"X-GitHub-Api-Version": "2022-11-28"})
"""


def figures(folder):
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from fake_github.hub import Hub
    from fake_github.server import Server

    hub = Hub(folder / "origin.git")
    server = Server(hub, checked=False)
    try:
        yield from _figures(folder, hub, server)
    finally:
        server.close()


def _figures(folder, hub, server):
    from fake_github.server import TOKEN

    hub.commit("main", {"a": ""})
    hub.commit("change", {"b": ""})
    pull = hub.open_pull("change")
    env = server.env | {"GITHUB_TOKEN": TOKEN, "GITHUB_STEP_SUMMARY": ""}
    (folder / "pyproject.toml").write_text("[tool.everydevice.jobs.cpu]\nshards = 8\n")
    (folder / "pull.json").write_text(json.dumps(hub.pull_event(pull)))
    (folder / "said.json").write_text(json.dumps(hub.comment_event(pull, "writer", "/everydevice merge")))

    def command(*args):
        return python(folder, "-m", "everydevice", *args, status=(0, 1), env=env)

    def against_bare(name, call):
        server.log.clear()
        call()
        bare = python(folder, "-c", BARE, len(server.log), env=env)
        ours, floor = side_by_side(call, bare, rounds=7)
        return Figure(name, ours, "a bare httpx script with as many requests", floor, within=2)

    plan = command("plan", "--format", "json", "--event", "pull.json")
    ours, floor = side_by_side(plan, python(folder, "-c", "import click, msgspec, tomllib"), rounds=7)
    yield Figure("plan", ours, "importing its libraries", floor, within=2)

    for count in (10, 10_000):
        details = {"job": "cpu", "class": "new", "message": "Tensors differ. " * 20, "rerun": "pytest tests"}
        failures = [{"id": f"tests/test_ops.py::test_op[{n}]", **details} for n in range(count)]
        (folder / "verdict.json").write_text(json.dumps({"mergeable": False, "failures": failures}))
        comment = command("comment", "--verdict", "verdict.json", "--event", "pull.json")
        yield against_bare(f"comment, {count:,} failures", comment)
    yield against_bare("bot, a refused merge", command("bot", "--event", "said.json"))
