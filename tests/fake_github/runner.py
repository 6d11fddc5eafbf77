"""Plays the example workflows: their own conditions, permissions and scripts, on this machine.

Steps that install are left out, and the few actions that the workflows use are imitated.
"""

import fnmatch
import json
import re
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from fake_github.hub import GIT_ENV, git
from fake_github.server import TOKEN

EXAMPLES = Path(__file__).resolve().parents[2] / "examples" / "github"

_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
_TERM = re.compile(r"'[^']*'|[A-Za-z_][\w.-]*\(?|&&|\|\||!(?!=)")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}
_FUNCTIONS = {
    "always": lambda: True,
    "cancelled": lambda: False,
    "contains": lambda text, part: part.lower() in (text or "").lower(),
    "startsWith": lambda text, start: (text or "").lower().startswith(start),
    "format": lambda template, *values: template.format(*values),
    "fromJSON": json.loads,
}


def load_workflow(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def evaluate(expression, context):
    def value(path):
        found = context
        for key in path.split("."):
            found = (found or {}).get(key)
        return {None: None} if found == {} else found  # an empty object is true

    def python(match):
        term = match[0]
        return term if term[0] == "'" or term[-1] == "(" else _OPERATORS.get(term, f"value({term!r})")

    return eval(f"({_TERM.sub(python, expression)})", {"value": value, **_FUNCTIONS})


def expand(text, context):
    return _EXPRESSION.sub(lambda m: "" if (v := evaluate(m[1], context)) is None else str(v), str(text))


def _runs(part, context, all_well):
    condition = _EXPRESSION.sub(r"\1", part.get("if", "1"))
    return (all_well or re.search(r"(always|cancelled)\(", condition)) and evaluate(condition, context)


@dataclass
class Played:
    jobs: dict = field(default_factory=dict)  # name: whether every step of every shard succeeded
    log: str = ""
    summary: str = ""


class Runner:
    def __init__(self, project, server):
        self.project, self.server, self.hub = project, server, server.hub
        (project.root / "pytest.ini").unlink(missing_ok=True)  # checkouts lie below, and are their own roots
        self.artifacts = {}  # (run, name): folder
        self.env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p everydevice"}

    def play(self, workflow, event_name, event, *, run_id, sha=None, ref="refs/heads/main", attempt=1):
        event = event | {"repository": {"default_branch": "main"}}
        github = {"event_name": event_name, "event": event, "token": TOKEN, "ref": ref}
        github |= {"sha": sha or self.hub.tip("main"), "run_id": run_id, "run_attempt": attempt}
        context, played = {"github": github, "inputs": event.get("inputs"), "needs": {}}, Played()
        for name, job in load_workflow(EXAMPLES / "workflows" / workflow)["jobs"].items():
            if not _runs(job, context, played.jobs.get(job.get("needs"), "needs" not in job)):
                continue
            matrix = job.get("strategy", {}).get("matrix")
            entries = evaluate(_EXPRESSION.sub(r"\1", matrix), context)["include"] if matrix else [{}]
            ends = []
            for index, entry in enumerate(entries):
                own = context | {"matrix": entry, "strategy": {"job-index": index}, "steps": {}}
                ends.append(self._job(job, own, played))
            played.jobs[name] = all(ends)
            context["needs"][name] = {
                "outputs": {k: expand(v, own) for k, v in job.get("outputs", {}).items()}
            }
        assert TOKEN not in played.log + played.summary
        return played

    def _job(self, job, context, played):
        temp = Path(tempfile.mkdtemp(dir=self.project.root))
        (temp / "work").mkdir()
        (temp / "event.json").write_text(json.dumps(context["github"]["event"]))
        context["runner"] = {"temp": temp}
        context["env"] = {name: expand(value, context) for name, value in job.get("env", {}).items()}
        self.server.permissions, all_well = job["permissions"], True
        for step in job["steps"]:
            if not _runs(step, context, all_well) or step.get("name", "").startswith("Install"):
                continue
            if "uses" in step:
                inputs = {name: expand(value, context) for name, value in step.get("with", {}).items()}
                self._action(step["uses"].partition("@")[0], inputs, context["github"], temp / "work")
            else:
                all_well &= self._script(step, context, temp, played)
        return all_well

    def _script(self, step, context, temp, played):
        files = {"GITHUB_OUTPUT": temp / "output", "GITHUB_STEP_SUMMARY": temp / "summary"}
        for path in files.values():
            path.write_text("")
        env = files | {"RUNNER_TEMP": temp, "GITHUB_EVENT_PATH": temp / "event.json"}
        env |= {"GITHUB_RUN_ID": context["github"]["run_id"], "GH_TOKEN": ""}
        env |= GIT_ENV | self.server.env | self.env | context["env"]
        env |= {name: expand(value, context) for name, value in step.get("env", {}).items()}
        strings = {name: str(value) for name, value in env.items()}
        done = self.project.run("bash", "-e", "-c", step["run"], env=strings, cwd=temp / "work")
        played.log += done.output
        played.summary += files["GITHUB_STEP_SUMMARY"].read_text(encoding="utf-8")
        outputs = dict(line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
        context["steps"][step.get("id")] = {"outputs": outputs}
        return done.returncode == 0

    def _action(self, name, inputs, github, work):
        if name == "actions/checkout":
            whole = inputs.get("fetch-depth") == "0"
            git(work, "init", "--quiet", "--template=")
            git(work, "remote", "add", "origin", self.hub.folder.as_uri())
            git(
                work,
                "fetch",
                "--quiet",
                "origin",
                *([] if whole else ["--depth=1", inputs.get("ref", github["sha"])]),
            )
            git(work, "checkout", "--quiet", f"origin/{inputs['ref']}" if whole else "FETCH_HEAD")
        elif name == "actions/upload-artifact":
            assert (github["run_id"], inputs["name"]) not in self.artifacts, (
                "a name can be used once in a run"
            )
            if Path(inputs["path"]).exists():
                self.artifacts[github["run_id"], inputs["name"]] = inputs["path"]
        elif name == "actions/download-artifact":
            for (run, artifact), folder in self.artifacts.items():
                if run == int(inputs.get("run-id", github["run_id"])) and fnmatch.fnmatch(
                    artifact, inputs["pattern"]
                ):
                    shutil.copytree(folder, inputs["path"], dirs_exist_ok=True)
        else:
            assert name == "./.github/everydevice"
