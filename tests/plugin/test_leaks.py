import pytest

# Code that leaks, and the name by which the failure calls the setting.
LEAKS = {
    "torch.set_default_dtype(torch.float64)": "default dtype was torch.float32, and was left torch.float64",
    "torch.set_default_device('meta')": "default device was cpu, and was left meta",
    "torch.device('meta').__enter__()": "default device",
    "torch.set_grad_enabled(False)": "grad mode",
    "keep.append(torch.inference_mode()); keep[-1].__enter__()": "inference mode",
    "torch.set_anomaly_enabled(True)": "anomaly detection",
    "torch.set_autocast_enabled('cpu', True)": "autocast on cpu",
    "torch.use_deterministic_algorithms(True, warn_only=True)": "use_deterministic_algorithms",
    "torch.utils.deterministic.fill_uninitialized_memory = False": "fill_uninitialized_memory",
    "torch.backends.cudnn.deterministic = True": "cudnn.deterministic",
    "torch.backends.cudnn.benchmark = True": "cudnn.benchmark",
    "torch.backends.mkldnn.deterministic = True": "mkldnn.deterministic",
    "torch.backends.cuda.matmul.allow_tf32 = True": "matmul.allow_tf32",
    "torch.backends.cudnn.allow_tf32 = False": "cudnn.allow_tf32",
    "torch.set_float32_matmul_precision('medium')": "was highest, and was left medium",
    "torch.backends.fp32_precision = 'tf32'": "backends.fp32_precision",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'": "cuda.matmul.fp32_precision",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'": "cudnn.conv.fp32_precision",
    "torch.set_autocast_dtype('cpu', torch.float16)": "autocast dtype on cpu",
    "torch.backends.mkldnn.enabled = False": "mkldnn.enabled",
    "torch.backends.cudnn.enabled = False": "cudnn.enabled",
    "torch.backends.cuda.enable_flash_sdp(False)": "flash_sdp_enabled",
    "torch.backends.cuda.matmul.allow_fp16_accumulation = True": "allow_fp16_accumulation",
    "torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False": "allow_fp16_reduced",
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False": "allow_bf16_reduced",
}
TIDY = [
    "torch.set_default_device('meta'); torch.set_default_device('cpu')",
    "torch.backends.cuda.matmul.allow_tf32 = True; torch.backends.cuda.matmul.allow_tf32 = False",
    "torch.set_float32_matmul_precision('high'); torch.set_float32_matmul_precision('highest')",
    "torch.backends.cudnn.allow_tf32 = False; torch.backends.cudnn.allow_tf32 = True",
    "with torch.no_grad(), torch.autocast('cpu'), torch.inference_mode(), torch.device('meta'): pass",
]

SETTINGS = f"""
    import pytest, torch
    import everydevice as ed

    keep = []

    def settings():
        b, made = torch.backends, torch.ones(1, requires_grad=True) * 2
        return (
            made.dtype, made.device, made.requires_grad, made.is_inference(), torch.is_anomaly_enabled(),
            torch.is_autocast_enabled("cpu"), torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory, b.cudnn.deterministic, b.cudnn.benchmark,
            b.mkldnn.deterministic, b.cuda.matmul.allow_tf32, b.cudnn.allow_tf32, b.fp32_precision,
            torch.get_float32_matmul_precision(), b.cuda.matmul.fp32_precision, b.cudnn.conv.fp32_precision,
            torch.get_autocast_dtype("cpu"), b.mkldnn.enabled, b.cudnn.enabled, b.cuda.flash_sdp_enabled(),
            b.cuda.matmul.allow_fp16_accumulation, b.cuda.matmul.allow_fp16_reduced_precision_reduction,
            b.cuda.matmul.allow_bf16_reduced_precision_reduction,
        )

    AT_FIRST = settings()
    CODE = {[*LEAKS, *TIDY, "pass"]!r}

    @ed.devices("cpu")
    @pytest.mark.parametrize("n", range(len(CODE)))
    def test_code(device, n):
        assert settings() == AT_FIRST
        exec(CODE[n])
"""

FIXTURES = """
    import pytest, torch
    import everydevice as ed

    def sets(scope, restore=True):
        @pytest.fixture(scope=scope)
        def fixture():
            before = torch.get_default_dtype()
            torch.set_default_dtype(torch.float64)
            yield
            if restore:
                torch.set_default_dtype(before)
        return fixture

    by_function, by_class = sets("function"), sets("class")
    untidy_function, untidy_class = sets("function", False), sets("class", False)

    @pytest.fixture(scope="module", params=[True, False])
    def by_module(request):
        torch.backends.cudnn.benchmark = request.param
        yield request.param
        torch.backends.cudnn.benchmark = False

    @pytest.fixture(scope="session")
    def configures_the_run():
        torch.backends.cudnn.deterministic = True

    pytestmark = ed.devices("cpu")

    def test_function(device, by_function):
        assert torch.get_default_dtype() is torch.float64

    def test_monkeypatch(device, monkeypatch):
        monkeypatch.setattr(torch.backends.mkldnn, "deterministic", True)

    def test_finalizer(device, request):
        torch.set_grad_enabled(False)
        request.addfinalizer(lambda: torch.set_grad_enabled(True))

    class TestXunit:
        def teardown_method(self):
            torch.set_grad_enabled(True)

        def test_method(self, device):
            torch.set_grad_enabled(False)

    @pytest.mark.usefixtures("by_class")
    class TestClass:
        def test_outside_the_matrix(self):
            pass

        @pytest.mark.parametrize("n", [1, 2])
        def test_class(self, device, n):
            assert torch.get_default_dtype() is torch.float64

    @pytest.mark.usefixtures("by_class")
    class TestLast:
        def test_leak_behind_a_fixture(self, device, monkeypatch):
            torch.set_default_dtype(torch.float16)

    def test_untidy_function(device, untidy_function):
        pass

    class TestUntidy:
        def test_untidy_class(self, device, untidy_class):
            pass

    def test_raises_and_leaks(device):
        torch.set_default_dtype(torch.float16)
        raise KeyError("its own error")

    def test_module(device, by_module):
        assert torch.backends.cudnn.benchmark is by_module

    @pytest.mark.parametrize("n", [1, 2])
    def test_session(device, configures_the_run, n):
        assert torch.backends.cudnn.deterministic and torch.get_default_dtype() is torch.float32
"""


@pytest.fixture(scope="module")
def cases(module_project):
    module_project.write("test_1.py", SETTINGS)
    module_project.write("test_2.py", FIXTURES)
    assert module_project.pytest("--ed-results=results.jsonl").returncode == 1
    return module_project.cases()


@pytest.mark.parametrize("code", LEAKS)
def test_a_leak_fails_its_case_and_is_put_back(cases, code):
    case = cases[f"test_code[cpu-{list(LEAKS).index(code)}]"]
    (failure,) = case["failures"]
    assert (case["outcome"], failure["raises"]) == ("failed", "StateLeakError"), case["detail"]
    assert LEAKS[code] in failure["message"]


@pytest.mark.parametrize("n", range(len(LEAKS), len(LEAKS) + len(TIDY) + 1))
def test_setting_and_restoring_is_no_leak(cases, n):
    case = cases[f"test_code[cpu-{n}]"]
    assert case["outcome"] == "passed", case["detail"]


def test_fixtures_may_set_and_restore_at_any_scope(cases):
    red = {name: case["detail"] for name, case in cases.items() if case["outcome"] != "passed"}
    blamed = {
        "TestLast::test_leak_behind_a_fixture[cpu]": "was torch.float64, and was left torch.float16",
        "test_untidy_function[cpu]": "this case leaked",
        "TestUntidy::test_untidy_class[cpu]": "the fixture 'untidy_class' leaked",
        "test_raises_and_leaks[cpu]": "its own error",
    }
    assert {name for name in red if not name.startswith("test_code")} == blamed.keys()
    for name, message in blamed.items():
        assert message in red[name]
    assert len(cases) == len(LEAKS) + len(TIDY) + 16
