import pytest


def problems(desk, *files):
    return [(found["entry"], found["problem"]) for found in desk.json("audit", *files)["findings"]]


def test_each_problem_is_named(desk):
    desk.entry(tests=["t.py::test_needed"])
    desk.entry(tests=["t.py::test_fixed"])
    desk.entry(tests=["t.py::test_needed", "t.py::test_matmull"])
    desk.entry(tests=["t.py::test_matmul"])
    desk.entry(tests=["t.py::test_needed"], expires="2020-01-01")
    desk.entry(tests=["t.py::test_needed"], reason="untriaged: not implemented")
    desk.entry(tests=["t.py::test_matmul"], devices=["rocm"])
    results = desk.results(
        desk.case("t.py::test_needed", desk.raised()),
        desk.case("t.py::test_fixed"),
        desk.case("t.py::test_matmul[cpu-int8]", desk.raised()),
        desk.case("t.py::test_matmul[cpu-float32]"),
    )
    before = desk.path.read_bytes()
    assert problems(desk, results) == [
        (2, "stale"),
        (3, "dead"),
        (4, "too_broad"),
        (5, "expired"),
        (6, "untriaged"),
        (7, "not_exercised"),
    ]
    text = desk.cli("audit", results).output
    assert "Did you mean t.py::test_matmul?" in text and "t.py::test_matmul[cpu-float32]" in text
    assert desk.path.read_bytes() == before


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        ({"tests": ["t.py::fails"]}, 0),
        ({"tests": ["t.py::fails"], "reason": "untriaged"}, 0),
        ({"tests": ["t.py::fails"], "platforms": ["macos"]}, 0),
        ({"tests": ["t.py::passes"], "expect": "flaky"}, 0),
        ({"tests": ["t.py::passes"]}, 1),
        ({"tests": ["t.py::absent"]}, 1),
        ({"tests": ["t.py::*"]}, 1),
        ({"tests": ["t.py::fails"], "expires": "2020-01-01"}, 1),
    ],
)
def test_exit_status(desk, entry, status):
    desk.entry(**entry)
    results = desk.results(desk.case("t.py::fails", desk.raised()), desk.case("t.py::passes"))
    assert desk.cli("audit", results).exit_code == status


@pytest.mark.parametrize(
    "partial",
    [{"filtered": True}, {"shard": (1, 2)}, {"paths": ("u.py",)}, {"complete": False}, {"dtypes": ("int8",)}],
)
def test_a_partial_run_proves_no_entry_dead(desk, partial):
    desk.entry(tests=["t.py::absent"])
    assert problems(desk, desk.results(desk.case("u.py::other"), **partial)) == [(1, "not_exercised")]


def test_all_shards_together_do(desk):
    desk.entry(tests=["t.py::absent"])
    shards = [desk.results(desk.case(f"t.py::test_{n}"), shard=(n, 2), paths=("t.py",)) for n in (1, 2)]
    assert problems(desk, *shards) == [(1, "dead")]


@pytest.mark.parametrize(
    "entry",
    [
        {"tests": ["t.py::test_a[cuda-int8]"]},
        {"tests": ["t.py::TestGpuCUDA::test_a_cuda"]},
        {"tests": ["*::TestGpu::test_a"], "devices": ["cuda"]},
        {"tests": ["t.py::test_gpu_only[3]"]},
        {"tests": ["needs_triton.py::test_a"]},
        {"tests": ["ignored.py::test_a"]},
        {"tests": ["conform::add"]},
    ],
)
def test_a_test_that_only_other_runs_have_is_not_dead(desk, entry):
    desk.entry(**entry)
    for name in ("t.py", "ignored.py", "needs_triton.py"):
        (desk.root / name).touch()
    skipped = [
        desk.case(name, outcome="skipped") for name in ("t.py::test_gpu_only[no-device]", "needs_triton.py")
    ]
    assert problems(desk, desk.results(desk.case("t.py::test_a[cpu-int8]"), *skipped)) == [
        (1, "not_exercised")
    ]


@pytest.mark.parametrize(
    ("pattern", "nearest"),
    [
        ("tets/t.py::TestOps::test_250", "tests/t.py::TestOps::test_250"),
        ("*::TestOsp::test_250", "*::TestOps::test_250"),
        ("tests/tt.py::*", "tests/t.py::*"),
    ],
)
def test_the_nearest_test_is_suggested(desk, pattern, nearest):
    desk.entry(tests=[pattern])
    results = desk.results(*(desk.case(f"tests/t.py::TestOps::test_{n}") for n in range(500)))
    assert [found["nearest"] for found in desk.json("audit", results)["findings"]] == [nearest]


def test_an_entry_whose_samples_now_pass_is_stale_though_the_case_fails(desk):
    for sample in ("empty", "step2"):
        desk.entry(tests=["t.py::op"], checks=["layout"], samples=[sample])
    case = desk.case("t.py::op[layout-cpu-float32]", desk.wrong(0.1, "step2"))
    assert problems(desk, desk.results(case)) == [(1, "stale")]
    assert problems(desk, desk.results(case, sample="step2")) == [(1, "not_exercised")]


def test_entries_that_contradict_each_other_are_bad_input(desk):
    desk.entry(tests=["t.py::*"])
    desk.entry(tests=["t.py::a"], expect="crash")
    done = desk.cli("audit", desk.results(desk.case("t.py::a")))
    assert done.exit_code == 2
    assert all(word in done.output for word in ("entry 1", "entry 2", "contradict", "t.py::a"))
