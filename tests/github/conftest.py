import json

import pytest
from fake_github.hub import Hub
from fake_github.server import TOKEN, Server

JOBS = """
[tool.everydevice.jobs.cpu]
labels = ["ciflow/default"]

[tool.everydevice.jobs.cuda]
labels = ["ciflow/cuda", "ciflow/all"]
"""


@pytest.fixture
def hub(tmp_path_factory):
    return Hub(tmp_path_factory.mktemp("github") / "origin.git")


@pytest.fixture
def server(hub):
    """Every test also holds all of its traffic to GitHub's description."""
    running = Server(hub)
    yield running
    running.close()
    assert not running.problems, "\n".join(running.problems)


@pytest.fixture
def pull(hub):
    hub.commit("main", {"kernel.py": "one\n"})
    hub.commit("change", {"kernel.py": "two\n"})
    return hub.open_pull("change")


@pytest.fixture
def step(project, server):
    """Run a command as a step of a workflow would, and see that it keeps the token to itself."""
    project.write("pyproject.toml", JOBS)

    def run(*args, event=None, env=None):
        variables = server.env | {"GITHUB_TOKEN": TOKEN, "GH_TOKEN": ""}
        if event is not None:
            variables["GITHUB_EVENT_PATH"] = str(project.write("event.json", json.dumps(event)))
        done = project.cli(*args, env=variables | (env or {}))
        assert TOKEN not in done.output
        assert "Traceback (most recent call last)" not in done.stderr
        return done

    return run
