import json
import sys

import pytest

JOBS = """
[tool.everydevice.jobs.cpu]
labels = ["ciflow/default"]
shards = 2

[tool.everydevice.jobs.cuda]
labels = ["ciflow/cuda", "ciflow/all"]
runs-on = ["self-hosted", "gpü"]

[tool.everydevice.jobs.rocm]
labels = ["ciflow/rocm", "ciflow/all"]
unstable = true

[tool.everydevice.jobs.meta]
"""
DEFAULT = ["cpu", "cpu", "meta"]


@pytest.fixture
def plan(project):
    project.write("pyproject.toml", JOBS)
    return lambda *args, **kwargs: project.cli("plan", *args, **kwargs)


def jobs(done):
    assert done.returncode == 0, done.output
    return [entry["job"] for entry in json.loads(done.stdout)["include"]]


def test_the_matrix_has_shards_and_the_jobs_own_keys_on_one_line(plan):
    done = plan("--label", "bug,CIFlow/CUDA", "--format", "json")
    assert done.stdout.count("\n") == 1 and done.stdout.isascii()
    assert json.loads(done.stdout) == {
        "include": [
            {"job": "cpu", "shard": "1/2"},
            {"job": "cpu", "shard": "2/2"},
            {"job": "cuda", "shard": "1/1", "runs-on": ["self-hosted", "gpü"]},
            {"job": "meta", "shard": "1/1"},
        ]
    }


def test_markdown_and_text_list_triggered_and_skipped_jobs(plan):
    assert plan("-l", "ciflow/rocm", "--format", "markdown").stdout.splitlines()[2:] == [
        "| `cpu` | triggered, 2 shards | `ciflow/default` |",
        "| `rocm` | triggered, unstable | `ciflow/rocm, ciflow/all` |",
        "| `meta` | triggered | `ciflow/default` |",
        "| `cuda` | skipped | `ciflow/cuda, ciflow/all` |",
    ]
    assert plan().stdout.splitlines()[2].split() == ["cuda", "skipped", "ciflow/cuda,", "ciflow/all"]


def test_a_pipe_gets_utf_8_whatever_the_code_page(project):
    project.write("pyproject.toml", '[tool.everydevice.jobs.cpu]\nlabels = ["ciflow/漢"]\n')
    done = project.cli("plan", "--all", env={"PYTHONIOENCODING": "cp1252"})
    assert (done.returncode, done.stdout.split()) == (0, ["cpu", "triggered", "ciflow/漢"])


def test_labels_come_from_the_event_even_in_a_subfolder(plan, project):
    event = {"pull_request": {"labels": [{"name": "ciflow/rocm"}, {"name": "needs review"}]}}
    env = {"GITHUB_EVENT_PATH": str(project.write("sub/event.json", "\ufeff" + json.dumps(event)))}
    assert jobs(plan("--format", "json", env=env, cwd="sub")) == ["cpu", "cpu", "rocm", "meta"]
    assert jobs(plan("--format", "json", "--event", project.write("push.json", '{"ref": "main"}'))) == DEFAULT
    assert len(jobs(plan("--format", "json", "--all"))) == 5


def test_a_rerun_asks_github_for_the_labels(step, hub, pull):
    event = hub.pull_event(pull)
    pull.labels = ["ciflow/cuda"]
    assert jobs(step("plan", "--current", "--format", "json", event=event)) == ["cpu", "cuda"]


@pytest.mark.parametrize(
    ("config", "args", "words"),
    [
        (JOBS, ["-l", "ciflow/cdua"], "Did you mean 'ciflow/cuda'?"),
        (JOBS, ["--event", "pyproject.toml"], "not a GitHub event"),
        (JOBS, ["--current"], "needs the event"),
        ("", [], "no job is declared"),
        ("[tool.everydevice.jobs.a]\nlabels = ['ciflow/a']", [], "no job would run"),
        ("[tool.everydevice.jobs.a]\nlabels = ['cuda']", [], "would never apply"),
        (JOBS + "shards = 255", [], "257 shards"),
    ],
    ids=range(7),
)
def test_bad_input(project, config, args, words):
    project.write("pyproject.toml", config)
    done = project.cli("plan", *args)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr


def test_only_what_talks_to_github_needs_the_extra(plan, project):
    hidden = (
        "import sys; sys.modules.update(gidgethub=None, httpx=None, torch=None); import everydevice.__main__"
    )
    project.write("event.json", "{}")
    assert jobs(project.run(sys.executable, "-c", hidden, "plan", "--format", "json")) == DEFAULT
    done = project.run(sys.executable, "-c", hidden, "bot", "--event", "event.json")
    assert done.returncode == 2
    assert "needs the `github` extra" in done.stderr
