import sys
from pathlib import Path

SCENARIOS = Path(__file__).with_name("sim_scenarios.py")


def test_sim_behaves_like_a_device_and_exits_cleanly(project):
    """This also fails when a private name of torch moves: the scenarios reach each of them."""
    project.write("test_scenarios.py", SCENARIOS.read_text(encoding="utf-8"))
    done = project.pytest("--tb=short")
    assert done.returncode == 0, done.output


def test_sim_refuses_a_slot_that_another_backend_holds(project):
    script = """
import torch
from everydevice import UsageError
from everydevice.backends import sim

original = torch.Generator
torch.utils.rename_privateuse1_backend("npu")
try:
    sim.load()
except UsageError as error:
    print(error)
assert torch.Generator is original
"""
    done = project.run(sys.executable, "-c", script)
    assert done.returncode == 0, done.output
    assert "the backend 'npu' holds" in done.stdout
