import json

import pytest

DRAWS = """
    import json, os, random
    import numpy, pytest, torch
    import everydevice as ed

    def draw(device="cpu"):
        by_torch = [torch.rand((), device=device).item(), torch.rand(()).item()]
        return [*by_torch, random.random(), numpy.random.rand()]

    @pytest.fixture(scope="module")
    def shared():
        return draw()

    @pytest.fixture
    def own(device):
        return draw(device)

    @ed.devices()
    @pytest.mark.parametrize("n", [1, 2])
    def test_draws(device, n, shared, own, request):
        with open(os.environ["DRAWS"], "a") as file:
            print(json.dumps([request.node.name, [shared, own, draw(device)]]), file=file)

    @pytest.fixture
    def seeded():
        torch.manual_seed(7)

    @ed.devices("cpu")
    def test_a_fixture_has_the_last_word(device, seeded):
        assert torch.initial_seed() == 7
"""


@pytest.fixture(scope="module")
def draws(module_project):
    module_project.write("deep/test_draws.py", DRAWS)

    def run(*args, cwd="."):
        log = module_project.write("draws.jsonl", "")
        done = module_project.pytest("--ed-device=cpu,sim", *args, cwd=cwd, env={"DRAWS": str(log)})
        assert done.returncode == 0, done.output
        return dict(map(json.loads, log.read_text().splitlines()))

    return run


@pytest.fixture(scope="module")
def whole(draws):
    return draws()


def test_cases_and_their_fixtures_draw_different_numbers(whole):
    assert len(whole) == 4
    for generator in range(4):
        assert len({part[generator] for parts in whole.values() for part in parts[1:]}) == 8


def test_a_case_draws_the_same_alone_in_a_worker_and_under_another_root(draws, whole):
    name = "test_draws[sim-2]"
    assert draws(f"test_draws.py::{name}", "--rootdir=.", "--ed-workers=1", cwd="deep") == {name: whole[name]}


def test_the_seed_option_changes_every_draw(draws, whole):
    def numbers(run):
        return {number for parts in run.values() for part in parts for number in part}

    other = draws("--ed-seed=1")
    assert other.keys() == whole.keys()
    assert not numbers(other) & numbers(whole)
