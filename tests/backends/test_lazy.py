"""lazy lets one computation's error spill into later ones, which must not be blamed for it."""

TESTS = """
    import pytest
    import torch
    import everydevice as ed

    pytestmark = ed.devices("lazy")

    def mismatched(device):
        return torch.mv(torch.ones(2, 3).to(device), torch.ones(2).to(device))

    def test_fails(device):
        mismatched(device).cpu()

    def test_after_a_failure(device):
        assert (torch.ones(2).to(device) + 1).cpu().tolist() == [2, 2]

    def test_expects_the_error(device):
        with pytest.raises(RuntimeError, match="size mismatch"):
            mismatched(device).cpu()

    def test_after_a_caught_error(device):
        assert (torch.ones(2).to(device) + 1).cpu().tolist() == [2, 2]

    test_suite = ed.op_suite(
        lambda x: x * 2 + (mismatched(x.device).sum() if len(x) == 4 else 0),
        lambda t: t("n"),
        reference=lambda x: x * 2,
        sizes={"n": [4, 5, 40]},
        checks="reference",
    )
"""


def test_an_error_is_blamed_only_on_the_case_and_the_sample_that_caused_it(project):
    project.write("test_it.py", TESTS)
    project.pytest("--ed-device=lazy", "--ed-results=results.jsonl")
    cases = project.cases()
    failed = {name.partition("[")[0]: case for name, case in cases.items() if case["outcome"] != "passed"}
    assert len(cases) == 5
    assert failed.keys() == {"test_fails", "test_suite"}
    assert "fails on 1 of" in failed["test_suite"]["detail"]


def test_a_refused_first_scalar_does_not_break_later_cases(project):
    project.write(
        "test_it.py",
        """
        import torch
        import everydevice as ed

        pytestmark = ed.devices("lazy")

        def test_complex32(device):
            torch.ones(()).chalf().to(device).neg().cpu()

        def test_more_scalars_than_it_caches(device):
            for value in range(2, 300):
                assert torch.tensor(value).to(device).neg().item() == -value
        """,
    )
    project.pytest("--ed-device=lazy", "--ed-results=results.jsonl")
    outcomes = {name: case["outcome"] for name, case in project.cases().items()}
    assert outcomes == {"test_complex32[lazy]": "failed", "test_more_scalars_than_it_caches[lazy]": "passed"}
