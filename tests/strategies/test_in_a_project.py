"""What needs a process of its own: other devices, crashes and imports."""

import re
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs" / "strategies.md"

TESTS = """
import ctypes
import pytest, torch, torch.nn.functional as F
from hypothesis import Phase, given, settings
import everydevice as ed
from everydevice.strategies import indices, sizes, tensors

settings.register_profile("quick", settings(), max_examples=15, deadline=None, phases=[Phase.generate])
settings.load_profile("quick")

@ed.devices("cpu", "meta", "sim", "lazy")
@ed.dtypes("bfloat16", "complex64")
class TestCase:
    @given(x=tensors(2, 3), index=indices(2, of=3), mask=tensors(2, dtype="bool", device="cpu"))
    def test_follows(self, device, dtype, x, index, mask):
        assert (x.device, x.dtype, x.shape) == (device, dtype, (2, 3))
        assert (index.device, index.dtype, mask.device.type) == (device, torch.int64, "cpu")

@given(tensors(2))
def test_outside_a_case(x):
    assert (x.device.type, x.dtype) == ("cpu", torch.float32)

@ed.devices("sim")
@given(tensors((), layouts="cpu_scalar"))
def test_cpu_scalar(device, x):
    assert x.is_cpu and x.storage_offset() == 1

@ed.devices("sim")
@given(tensors(2, 3, layouts="contiguous, transposed"))
def test_crashes(device, x):
    if x.stride() == (1, 2):
        ctypes.string_at(0)

@ed.devices("sim")
@ed.xfail("sim", raises=RuntimeError, match="same device", reason="forgets the device")
@given(tensors(3))
def test_known(device, x):
    ed.check_devices(lambda x: x + torch.ones(3), x)

@ed.devices("sim")
@given(tensors(2, "n"))
def test_agrees(device, x):
    ed.check_devices(F.gelu, x)
    ed.check_gradients(F.gelu, x)

def test_each_device_is_judged():
    def cos(x):
        return x.sin() if x.device.type == "sim" else x.cos()
    x = torch.randn(4, 8)
    ed.check_devices(cos, x, "lazy, meta")
    for dtype in (torch.float64, torch.int64, torch.bool):
        ed.check_devices(torch.clone, (9 * x).to(dtype), "sim")
    ed.check_devices(torch.nn.Linear(8, 2), x, torch.device("sim", 0))
    ed.check_devices(torch.eye, ed.call(3, device=torch.device("cpu")), "accelerator")
    ed.check_devices(torch.mul, (x.to("sim"), torch.tensor(2.0)))
    with pytest.raises(AssertionError, match="^on sim, with cpu as the reference:\\nwrong value"):
        ed.check_devices(cos, x)
    with pytest.raises(AssertionError, match="on cpu, the op raised"):
        ed.check_devices(lambda y: y * x.to("sim"), x, "sim")

def test_a_random_op():
    x = torch.randn(4, 8, device="sim")
    state = torch.sim.get_rng_state()
    ed.check_devices(F.dropout, x, random=True)
    assert torch.equal(state, torch.sim.get_rng_state())
    with pytest.raises(AssertionError, match="random=True"):
        ed.check_devices(F.dropout, x)
"""


@pytest.fixture(scope="module")
def cases(module_project):
    module_project.write("test_it.py", TESTS)
    module_project.write("test_convolution.py", re.search(r"```python\n(.*?)```", DOCS.read_text(), re.S)[1])
    module_project.write(
        "conftest.py",
        """
        from hypothesis import HealthCheck, settings
        settings.register_profile("busy", derandomize=True, suppress_health_check=[HealthCheck.too_slow])
        settings.load_profile("busy")
        """,
    )
    options = ["--ed-device=cpu,meta,sim,lazy", "--ed-workers=1", "--ed-results=results.jsonl"]
    module_project.pytest("-p", "_hypothesis_pytestplugin", *options)
    return module_project.cases()


def test_the_documented_convolution_runs_on_every_device_but_one(cases):
    assert {name: case["outcome"] for name, case in cases.items() if "conv2d" in name} == {
        f"test_conv2d[{device}-{dtype}]": "skipped" if device == "lazy" else "passed"
        for device in ("cpu", "sim", "lazy")
        for dtype in ("float32", "bfloat16")
    }


def test_strategies_and_checks_on_other_devices(cases):
    own = {name: case for name, case in cases.items() if not re.search("conv2d|crashes|known", name)}
    assert len(own) == 13
    assert {name: case.get("detail") for name, case in own.items() if case["outcome"] != "passed"} == {}
    assert cases["test_known[sim]"]["kind"] == "raised" and cases["test_known[sim]"]["expected"]


def test_a_crash_reports_its_example(cases):
    case = cases["test_crashes[sim]"]
    assert case["outcome"] == "crashed"
    assert "shape=(2, 3), strides=(1, 2), dtype=torch.float32, device=sim:0" in case["detail"]


def test_imports(project):
    script = """
        import sys, torch
        import everydevice as ed
        ed.check_gradients(torch.sin, torch.ones(3))
        assert not {"pytest", "_pytest", "hypothesis"} & sys.modules.keys()

        sys.modules["hypothesis"] = None
        try:
            import everydevice.strategies
        except ImportError as error:
            print(error)
        del sys.modules["hypothesis"]

        from hypothesis import settings
        before = settings.default, repr(settings())
        import everydevice.strategies
        assert before == (settings.default, repr(settings()))
    """
    done = project.run(sys.executable, project.write("script.py", script))
    assert done.returncode == 0, done.output
    assert "pip install hypothesis" in done.stdout
