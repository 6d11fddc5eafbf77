import json

import pytest
from fake_github.hub import git
from fake_github.rendering import HOSTILE, Rendered, assert_inert, assert_no_foreign_command
from fake_github.server import TOKEN


def failure(name, blame="new", **details):
    return {
        "id": f"tests/test_a.py::{name}",
        "job": "cpu",
        "class": blame,
        "message": "off by one",
        **details,
    }


@pytest.fixture
def post(step, project, hub, pull):
    """Post a ready verdict."""

    def run(*failures, event=None, args=(), env=None, **fields):
        mergeable = all(item["class"] != "new" for item in failures)
        verdict = {"mergeable": mergeable, "failures": failures, "jobs": [{"name": "cpu"}], **fields}
        project.write("verdict.json", json.dumps(verdict))
        variables = {"GITHUB_STEP_SUMMARY": str(project.write("summary.md", "")), **(env or {})}
        event = hub.pull_event(pull) if event is None else event
        return step("comment", "--verdict", "verdict.json", *args, event=event, env=variables)

    return run


def test_one_comment_and_the_status_follow_the_verdict(post, project, hub, pull):
    new = failure(
        "test_new", rerun="pytest tests/test_a.py::test_new", detail="\ntests/test_a.py:12: in test_new"
    )
    done = post(new, failure("test_old", "broken_trunk", evidence="It fails at the base too."))
    assert done.returncode == 1
    assert done.stdout.startswith(
        "::error file=tests/test_a.py,line=12,title=new in cpu%3A tests/test_a.py%3A%3A"
    )
    page = Rendered(*hub.said(pull))
    assert "Rerun: pytest tests/test_a.py::test_new" in page.visible and "test_old" not in page.visible
    assert all(words in page.folded for words in ("test_old", "It fails at the base too.", "ciflow/cuda"))
    assert "test_new" in (project.root / "summary.md").read_text()
    assert hub.status(pull.head)["state"] == "failure"

    assert json.loads(post(args=["--format", "json"]).stdout)["state"] == "success"
    [body] = hub.said(pull)
    assert "Mergeable" in body and "test_new" not in body
    assert hub.status(pull.head)["state"] == "success"


def test_a_planned_job_that_the_verdict_lacks_is_pending(post, project, hub, pull):
    pull.labels = ["ciflow/cuda"]
    assert post().returncode == 1
    assert hub.status(pull.head)["state"] == "pending"
    assert "cuda (pending)" in Rendered(*hub.said(pull)).visible
    project.write("plan.json", '{"include": [{"job": "cpu", "shard": "1/1"}]}')
    assert post(args=["--plan", "plan.json"]).returncode == 0
    assert '"labels":[]' in hub.said(pull)[0]  # so the bot will not merge on it


def test_no_verdict_replaces_a_green_one(post, hub, pull):
    post()
    pull.labels = ["ciflow/cdua"]
    assert post().returncode == 2
    assert hub.status(pull.head)["state"] == "error"
    assert "Did you mean 'ciflow/cuda'?" in hub.said(pull)[0]


def test_ten_thousand_hostile_failures_stay_text_within_every_limit(post, project, hub, pull):
    other_token = "ghs_" + "a1" * 18
    text = f"{HOSTILE}{TOKEN} {other_token} " + "\U0001f4a5" * 400
    fields = dict.fromkeys(("job", "device", "message", "rerun", "evidence"), text)
    failures = [
        failure(f"test[{n}{text}]", blame, **fields) if n < 300 else failure(f"test[{n}]", blame)
        for blame in ("new", "flaky")
        for n in range(5000)
    ]
    hub.git("update-ref", "refs/heads/a-->@everyone", hub.tip("main"))
    pull.base = "a-->@everyone"
    done = post(*failures, notes=[text])
    [body], summary = hub.said(pull), (project.root / "summary.md").read_text(encoding="utf-8")
    assert len(body) <= 65_536 < len(summary) and len(summary.encode()) <= 1 << 20
    for markdown in (body, summary):
        assert_inert(markdown)
        assert "New failures: 5,000" in markdown and "Rerun:" in markdown and "more failures" in markdown
    assert_no_foreign_command(done.output)
    assert done.stdout.count("::error") == 10 and "4,991 more" in done.stdout
    assert all(token[:12] not in body + summary + done.output for token in (TOKEN, other_token))


class TestOutdated:
    def test_an_old_head_posts_nothing(self, post, hub, pull, server):
        old_event, old_head = hub.pull_event(pull), pull.head
        hub.commit("change", {"kernel.py": "three\n"})
        for done in (post(event=old_event), post(event={}, args=["--pr", 1], head=old_head)):
            assert done.returncode == 0 and "outdated" in done.stdout
        assert not server.writes()

    def test_a_push_during_a_rate_limit_is_noticed(self, post, hub, pull, server):
        server.fault(
            "POST .*/comments", 429, {"Retry-After": 0}, then=lambda: hub.commit("change", {"a": ""})
        )
        assert "outdated" in post().stdout
        assert not hub.said(pull) and hub.status(pull.head)["state"] is None

    def test_an_earlier_run_or_stage_on_the_same_head_posts_nothing(self, post, hub, pull):
        earlier, later = hub.add_run(pull, "success"), hub.add_run(pull)
        started = hub.run_event(later)
        later.update(status="completed", conclusion="failure")
        post(failure("test_new"), event=hub.run_event(later))
        for event in (hub.run_event(earlier), started):
            assert "outdated" in post(event=event).stdout
        assert hub.status(pull.head)["state"] == "failure" and "test_new" in hub.said(pull)[0]

    def test_a_skipped_run_posts_nothing(self, post, hub, pull, server):
        started = hub.run_event(run := hub.add_run(pull))
        run.update(status="completed", conclusion="skipped")
        assert post(event=started).returncode == 0
        assert not server.writes()


class TestTrouble:
    def test_a_lost_answer_makes_no_second_comment(self, post, hub, pull, server):
        server.fault("POST .*/comments", 502, {"Retry-After": 0}, applied=True)
        assert post().returncode == 0
        assert server.writes().count("POST /repos/acme/kernels/issues/1/comments") == 1
        hub.add_comment(pull, hub.login, hub.said(pull)[0])
        post()
        assert len(hub.said(pull)) == 1

    def test_a_locked_conversation_still_turns_the_status_red(self, post, hub, pull, server):
        post()
        server.fault("PATCH", 403)
        assert post(failure("test_new")).returncode == 2
        assert hub.status(pull.head)["state"] == "failure"

    @pytest.mark.parametrize(
        ("fork", "status", "words"), [(True, 1, "workflow_run"), (False, 2, "read-only")]
    )
    def test_a_read_only_token(self, post, project, pull, server, fork, status, words):
        server.permissions = dict.fromkeys(("contents", "pull-requests", "statuses"), "read")
        pull.head_repository = "author/kernels" if fork else pull.head_repository
        done = post(failure("test_new"))
        assert done.returncode == status and words in done.output
        assert "test_new" in (project.root / "summary.md").read_text()

    def test_a_newer_comment_format_is_refused(self, post, hub, pull):
        hub.add_comment(pull, hub.login, '<!-- everydevice verdict {"version":2} -->')
        assert "version 2" in post().stderr


class TestResults:
    @pytest.fixture
    def judge(self, step, project, hub, pull):
        """Judge what a finished run on a fork left. Each file is a list of outcomes; "..." cuts it short."""
        pull.head_repository = "author/kernels"
        git(project.root, "init", "--quiet", "--template=")
        git(project.root, "remote", "add", "origin", str(hub.folder))
        git(project.root, "fetch", "--quiet", "origin")
        git(project.root, "checkout", "--quiet", "origin/main")

        def run(files, conclusion="failure", commit=None):
            header = {
                "type": "run",
                "version": 1,
                "job": "cpu",
                "commit": commit or hub.merged(pull, "Merge"),
            }
            (project.root / "results").mkdir()
            for name, outcomes in files.items():
                cases = [{"type": "case", "id": f"t.py::{n}", "outcome": o} for n, o in enumerate(outcomes)]
                lines = [header, *cases[:-1]] if "..." in outcomes else [header, *cases, {"type": "end"}]
                project.write(f"results/{name}.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
            run = hub.add_run(pull, conclusion)
            done = step("comment", "results", "--history", "history", "--run", run["id"])
            return hub.status(pull.head)["state"], hub.said(pull)[0], done

        return run

    @pytest.mark.parametrize(
        ("files", "conclusion", "state", "words"),
        [
            ({"attempt-1": ["passed", "..."], "attempt-2": ["passed"]}, "success", "success", "Mergeable"),
            ({"attempt-1": ["failed"], "attempt-2": ["passed"]}, "success", "failure", "t.py::0"),
            ({"attempt-1": ["passed"], "attempt-2": ["passed", "..."]}, "failure", "failure", "incomplete"),
            ({"one": ["passed", "..."], "two": ["passed"]}, "failure", "failure", "incomplete"),
            ({"one": ["passed"]}, "failure", "failure", "though no test failed"),
            ({}, "cancelled", "failure", "It has no results"),
        ],
    )
    def test_what_a_run_left(self, judge, files, conclusion, state, words):
        posted, body, _ = judge(files, conclusion)
        assert posted == state and words in body and "pending" not in body

    def test_results_of_another_commit_are_no_evidence(self, judge, hub):
        state, body, done = judge({"one": ["passed"]}, "success", commit=hub.tip("main"))
        assert (state, done.returncode) == ("error", 2)
        assert "neither the head" in body

    def test_results_against_another_base_are_no_evidence(self, judge, project, hub, pull):
        pull.base = "release"
        hub.commit("release", {"other": ""})
        merged, pull.base = hub.merged(pull, "Merge"), "main"
        state, body, _ = judge({"one": ["passed"]}, "success", commit=merged)
        assert state == "error" and "not on main" in body

    def test_the_head_itself_can_be_what_was_tested(self, judge, hub, pull):
        state, body, _ = judge({"one": ["passed"]}, "success", commit=pull.head)
        assert state == "success" and f"the base `{hub.tip('main')[:10]}`" in body

    def test_a_files_name_stays_text(self, judge, project):
        state, body, done = judge(
            {"a\n::stop-commands::x ##[error] @everyone": ["no such outcome", "passed"]}
        )
        assert state == "error"
        assert_inert(body)
        assert_no_foreign_command(done.output)
