import pytest

import everydevice as ed

MATRIX = """
    import pytest, torch
    import everydevice as ed

    @pytest.mark.parametrize("n", [3])
    @ed.dtypes("float32", torch.int8)
    @ed.devices("native")
    def test_op(device, dtype, n):
        made = torch.empty(n, device=device, dtype=dtype)
        assert isinstance(device, torch.device) and made.device == device and made.dtype is dtype

    @ed.devices()
    def test_values(device):
        assert torch.ones(2, device=device).sum().item() == 2

    @ed.dtypes("Complex", "half", {"long", "cfloat"})
    def test_dtypes(dtype):
        pass

    @ed.devices("CPU")
    @ed.devices(torch.device("meta"))
    def test_stacked(device):
        pass

    @ed.devices("accelerator")
    def test_accelerated(device):
        assert torch.empty(1, device=device).device == device

    @ed.devices("sim", "lazy")
    def test_on_request(device):
        pass

    @ed.devices("meta")
    class TestBase:
        def test_inherits(self, device):
            assert device.type in ("meta", "cpu")

        @ed.devices("cpu")
        def test_overrides(self, device):
            assert device.type == "cpu"

        def test_takes_none(self):
            pass

    @ed.devices("cpu")
    class TestDerived(TestBase):
        pass

    @ed.devices("cpu", "meta")
    @pytest.mark.parametrize("n", [1, pytest.param(2, marks=ed.devices("meta"))])
    def test_narrowed(device, n):
        pass

    class Suite:
        def checks_for(self, device, dtype):
            return ["reference", "layout"] + ["gradient"] * (dtype.is_floating_point and device.name == "cpu")

    @pytest.mark.ed_suite(Suite())
    @pytest.mark.ed_devices()
    @pytest.mark.ed_dtypes("bfloat16", "int8")
    def test_suite(check, device, dtype, request):
        assert request.node.name.endswith(f"[{check}-{device.type}-{str(dtype)[6:]}]")

    @ed.devices("meta")
    class TestSuites:
        @pytest.mark.ed_suite(Suite())
        @pytest.mark.ed_devices()
        @pytest.mark.ed_dtypes("int8")
        def test_suite(self, check, device, dtype):
            pass
"""

FIXTURES = """
    import pytest, torch
    import everydevice as ed

    pytestmark = [ed.devices("cpu", "meta"), ed.dtypes("float16", "float64")]
    built = []

    @pytest.fixture(params=[4])
    def x(request, device, dtype):
        return torch.empty(request.param, device=device, dtype=dtype)

    @pytest.fixture(scope="module")
    def model(device):
        built.append(device.type)
        return torch.nn.Linear(2, 2, device=device)

    def test_through_fixture(x, request):
        assert f"[{x.device.type}-{str(x.dtype)[6:]}-4]" in request.node.name

    @pytest.mark.parametrize("n", [1, 2, 3])
    def test_shared(model, device, dtype, n):
        assert model.weight.device == device and len(built) == len(set(built))

    def test_shared_again(model, device):
        assert model.weight.device == device and len(built) == len(set(built))
"""

OWN_FIXTURE = """
    import pytest
    import everydevice as ed

    @pytest.fixture(params=["mine"])
    def device(request):
        return request.param

    def test_unmarked(device):
        assert device == "mine"

    @ed.devices("cpu")
    def test_marked(device):
        assert device.type == "cpu"
"""


def ids(cases, test):
    return [name[len(test) + 1 : -1] for name in cases if name.startswith(f"{test}[")]


def run(project, *args):
    project.write("test_matrix.py", MATRIX)
    # With the suites' runner off, a stand-in suite's own function runs.
    options = ("--ed-results=results.jsonl", "-rs", "-pno:everydevice-suites")
    done = project.pytest(*options, *args, env={"CUDA_VISIBLE_DEVICES": ""})
    return done, project.cases()


@pytest.fixture(scope="module")
def default(module_project):
    module_project.write("test_fixtures.py", FIXTURES)
    module_project.write("test_own.py", OWN_FIXTURE)
    done, cases = run(module_project, "--strict-markers", "-Werror")
    assert done.returncode == 0, done.output
    return done, cases


def test_ids_hold_device_then_dtype_then_the_rest(default):
    _, cases = default
    assert ids(cases, "test_op") == ["cpu-float32-3", "cpu-int8-3", "meta-float32-3", "meta-int8-3"]
    assert ids(cases, "test_values") == ["cpu"]
    assert ids(cases, "test_dtypes") == ["complex64", "complex128", "float16", "int64"]
    assert ids(cases, "test_stacked") == ["cpu", "meta"]
    case = cases["test_op[meta-int8-3]"]
    assert (case["device"], case["dtype"], case["check"]) == ("meta", "int8", None)


def test_the_closest_mark_wins(default):
    _, cases = default
    assert ids(cases, "TestBase::test_inherits") == ["meta"]
    assert ids(cases, "TestBase::test_overrides") == ["cpu"]
    assert ids(cases, "TestDerived::test_inherits") == ["cpu"]
    assert cases["TestBase::test_takes_none"]["outcome"] == "passed"


def test_a_mark_on_a_parameter_narrows_it(default):
    _, cases = default
    skipped = [n for n in ids(cases, "test_narrowed") if cases[f"test_narrowed[{n}]"]["outcome"] != "passed"]
    assert skipped == ["cpu-2"]


def test_fixtures_of_any_scope_take_the_device(default):
    _, cases = default
    assert len(ids(cases, "test_through_fixture")) == 4
    assert len(ids(cases, "test_shared")) == 12
    assert ids(cases, "test_shared_again") == ["cpu", "meta"]


def test_a_users_own_device_fixture_is_left_alone(default):
    _, cases = default
    assert ids(cases, "test_unmarked") == ["mine"]
    assert cases["test_unmarked[mine]"]["device"] is None
    assert ids(cases, "test_marked") == ["cpu"]


def test_a_suite_has_a_case_for_each_check(default):
    _, cases = default
    assert ids(cases, "test_suite") == [
        *("reference-cpu-bfloat16", "layout-cpu-bfloat16", "gradient-cpu-bfloat16"),
        *("reference-cpu-int8", "layout-cpu-int8"),
    ]
    assert cases["test_suite[layout-cpu-int8]"]["check"] == "layout"
    assert ids(cases, "TestSuites::test_suite") == ["reference-meta-int8", "layout-meta-int8"]


def test_a_test_with_no_device_is_skipped_with_the_reason(default):
    done, cases = default
    assert cases["test_accelerated[no-device]"]["outcome"] == "skipped"
    assert "--ed-device sim" in cases["test_on_request[no-device]"]["reason"]
    assert "wanted but not run: sim (select it with --ed-device sim)" in done.stdout
    assert "wanted but not run: lazy (select it with --ed-device lazy)" in done.stdout
    assert any("wanted but not run" in line and "rocm" in line for line in done.stdout.splitlines())


def test_options_select(project):
    done, cases = run(
        project, "--ed-device=SIM, meta", "--ed-device=lazy", "--ed-dtype=integral", "--ed-check=layout"
    )
    assert done.returncode == 0, done.output
    assert ids(cases, "test_op") == ["meta-int8-3"]
    for test in ("test_values", "test_accelerated", "test_on_request"):
        assert ids(cases, test) == ["lazy", "sim"]
    assert ids(cases, "test_suite") == ["layout-lazy-int8", "layout-sim-int8"]
    assert ids(cases, "test_dtypes") == ["int64"]
    assert ids(cases, "TestDerived::test_inherits") == ["no-device"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--ed-device=meta", "-ktest_values"], "no test to run: needs a device that holds values"),
        (["--ed-dtype=bool"], "--ed-dtype selects no case: its dtypes are float32, int8"),
        (
            ["--ed-check=large", "-ktest_suite", "-pxdist", "-n1"],
            "its checks are reference, layout, gradient",
        ),
        (["-ktest_on_request", "--ed-workers=1", "--ed-start=spawn"], "no test to run: needs sim"),
    ],
)
def test_a_selection_that_leaves_nothing_is_not_green(project, args, message):
    done, cases = run(project, *args)
    assert done.returncode == 1, done.output
    assert any(line.startswith("not green") and message in line for line in done.stdout.splitlines())
    assert {case["outcome"] for case in cases.values()} <= {"passed", "skipped"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--ed-device=cdua"], "unknown device 'cdua'. Did you mean 'cuda'?"),
        (["--ed-device=cpu,cuda"], "device 'cuda' is absent: "),
        (["--ed-device=cuda", "-pxdist", "-n1"], "device 'cuda' is absent: "),
        (["--ed-device=cuda", "--ed-workers=1", "--ed-start=spawn"], "device 'cuda' is absent: "),
    ],
)
def test_a_device_that_cannot_be_had_is_never_green(project, args, message):
    project.write("test_plain.py", "def test_plain(): pass")
    done = project.pytest(*args, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode not in (0, 5)
    assert message in done.output
    assert "INTERNALERROR" not in done.output and "passed" not in done.output


BAD_MARKS = {
    "@ed.devices('cpu', 'metta')\ndef test(device): pass": "unknown device 'metta'. Did you mean 'meta'?",
    "@ed.devices('cuda:1')\ndef test(device): pass": "write 'cuda', with no index",
    "@ed.devices('tpu')\ndef test(device): pass": "belongs in the ledger's `backends`",
    "@ed.devices()\ndef test(): pass": "needs an argument 'device'",
    "pytestmark = ed.dtypes('bool')\ndef test(dtype=None): pass": "needs an argument 'dtype'",
    """
import pytest
@pytest.fixture(scope="module")
def device(): return "cpu"
@pytest.fixture(scope="module")
def model(device): pass
def test_own(model): pass
@ed.devices("meta")
def test_marked(model): pass
""": "fixture 'model' takes 'device' from everydevice.devices in some tests",
}


def test_bad_marks_are_errors_that_name_the_cause(project):
    for number, source in enumerate(BAD_MARKS):
        project.write(f"test_{number}.py", f"import everydevice as ed\n{source}\n")
    project.write(
        "test_vendor.py", "import everydevice as ed\n@ed.devices('npu')\ndef test_npu(device): pass"
    )
    project.write("known-failures.toml", 'version = 1\nbackends = ["npu"]\n')
    done = project.pytest("--ed-results=results.jsonl", "--continue-on-collection-errors")
    cases = project.cases()
    assert done.returncode == 1
    for number, message in enumerate(BAD_MARKS.values()):
        assert message in cases[f"test_{number}.py"]["detail"]
    assert "npu (its backend is not loaded" in cases["test_npu[no-device]"]["reason"]


def test_a_marked_testcase_is_refused(project):
    project.write(
        "test_unit.py",
        """
        import unittest
        import everydevice as ed

        @ed.devices()
        class Old(unittest.TestCase):
            def test_it(self): pass
        """,
    )
    done = project.pytest()
    assert done.returncode == 4
    assert "Old::test_it: pytest cannot pass a device or dtype to a unittest.TestCase" in done.output


@pytest.mark.parametrize(
    ("mark", "args", "message"),
    [
        (ed.dtypes, ["flaot32"], "Did you mean 'float32'"),
        (ed.dtypes, [], "names nothing"),
        (ed.devices, [[]], "names nothing"),
        (ed.devices, [""], "names nothing"),
        (ed.devices, [lambda device: None], "needs its parentheses"),
    ],
)
def test_marks_refuse_bad_arguments_at_once(mark, args, message):
    with pytest.raises(ed.UsageError, match=message):
        mark(*args)
