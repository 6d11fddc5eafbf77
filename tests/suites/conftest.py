from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def run_file(module_project):
    """Runs one of this folder's files of suites as a user's test_it.py. The result has its `.cases`."""

    def run(name, *args):
        module_project.write("test_it.py", Path(__file__).with_name(name).read_text(encoding="utf-8"))
        done = module_project.pytest("--ed-results=results.jsonl", *args)
        done.cases = module_project.cases() if done.returncode < 2 else {}
        done.red = {
            name: case.get("detail") or case["outcome"]
            for name, case in done.cases.items()
            if case["outcome"] not in ("passed", "skipped")
        }
        return done

    return run
