"""Small device-by-dtype tests, beside plain `parametrize` and PyTorch's own framework."""

import textwrap
from importlib.metadata import entry_points

from benchmarks.harness import Figure, pytest, python, side_by_side

DTYPES = (
    "torch.half, torch.bfloat16, torch.float, torch.double, torch.uint8, torch.int8, torch.int, torch.long"
)
TEST = """
def test_{n}({self}device, dtype):
    x = torch.ones(8, device=device, dtype=dtype)
    assert torch.equal(x + x, x * 2)
"""
OURS = f"@ed.devices('cpu')\n@ed.dtypes({DTYPES})"
PLAIN = f"@parametrize('dtype', [{DTYPES}], ids=str)\n@parametrize('device', [torch.device('cpu')], ids=str)"
PYTORCH_IMPORTS = """
import torch
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase
"""
SUITES = """
import pytest, torch, everydevice as ed
CHECKS = "reference gradient layout memory mutation repeat out fake errors dtypes".split()

class Suite:
    def checks_for(self, device, dtype):
        return CHECKS

def make():
    def test(check, device, dtype): pass
    return {marks}

globals().update({{f"test_{{n}}": make() for n in range(1250)}})
"""
SUITE_MARKS = f"pytest.mark.ed_suite(Suite())(ed.devices('cpu')(ed.dtypes({DTYPES})(test)))"
PLAIN_MARKS = (
    "pytest.mark.parametrize('check, device, dtype',"
    f" [(c, 'cpu', d) for d in ({DTYPES}) for c in CHECKS], ids=str)(test)"
)
CACHED = {"PYTHONDONTWRITEBYTECODE": ""}  # pytest keeps its rewritten modules, as it does for users


def _tests(decorators, count, self=""):
    return "".join(decorators + TEST.format(n=n, self=self) for n in range(count))


def _write_small_tests(folder, count):
    (folder / "test_ours.py").write_text("import torch, everydevice as ed\n" + _tests(OURS, count))
    header = "import pytest, torch\nparametrize = pytest.mark.parametrize\n"
    (folder / "test_plain.py").write_text(header + _tests(PLAIN, count))
    methods = textwrap.indent(_tests(f"@dtypes({DTYPES})", count, "self, "), "    ")
    footer = "instantiate_device_type_tests(TestAdd, globals(), only_for='cpu')\n"
    (folder / "test_pytorch.py").write_text(f"{PYTORCH_IMPORTS}class TestAdd(TestCase):\n{methods}{footer}")


def _passing(call, count):
    def checked():
        assert f"{count} passed" in call()

    return checked


def figures(folder):
    _write_small_tests(folder, 500)
    runs = (
        pytest(folder, "test_ours.py", env=CACHED),
        pytest(folder, "test_plain.py", plugins=(), env=CACHED),
        pytest(folder, "test_ours.py", "--ed-workers=2", env=CACHED),
        pytest(folder, "test_pytorch.py", plugins=(), env=CACHED),
        pytest(folder, "test_pytorch.py", "-n2", plugins=("xdist",), env=CACHED),
    )
    ours, plain, workers, theirs, theirs_xdist = side_by_side(*(_passing(run, 4000) for run in runs))
    yield Figure("4,000 cases in one process", ours, "plain parametrize", plain, within=1)
    best = min(theirs, theirs_xdist)
    yield Figure(
        "4,000 cases, two workers", workers, "PyTorch's framework, with xdist if faster", best, faster=3
    )

    (folder / "test_suites.py").write_text(SUITES.format(marks=SUITE_MARKS))
    (folder / "test_plain_suites.py").write_text(SUITES.format(marks=PLAIN_MARKS))
    ours, plain = side_by_side(
        pytest(folder, "test_suites.py", "--collect-only", "-q"),
        pytest(folder, "test_plain_suites.py", "--collect-only", "-q", plugins=()),
        rounds=1,
    )
    yield Figure("collecting 100,000 suite cases", ours, "plain parametrize", plain, within=1)

    (empty := folder / "empty").mkdir()
    (empty / "test_empty.py").write_text("def test_nothing(): pass\n")
    # Found as in a user's run. Naming it with -p would make only one side scan the installed packages.
    none = [f"no:{plugin.name}" for plugin in entry_points(group="pytest11")]
    autoload = CACHED | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}
    loaded, absent = side_by_side(
        pytest(empty, plugins=[name for name in none if name != "no:everydevice"], env=autoload),
        pytest(empty, plugins=none, env=autoload),
        rounds=30,
    )
    yield Figure("an empty run with the plugin unused", loaded, "without it", absent, within=1.02)

    help_, devices, torch = side_by_side(
        python(folder, "-m", "everydevice", "--help"),
        python(folder, "-m", "everydevice", "devices"),
        python(folder, "-c", "import torch"),
    )
    yield Figure("everydevice --help", help_, "import torch", torch, within=1 / 3)
    yield Figure("everydevice devices", devices, "import torch", torch, within=1.2)
