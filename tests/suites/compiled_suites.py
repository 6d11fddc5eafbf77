"""Subjects for torch.compile. test_modes.py runs this file."""

import torch
import torch.nn.functional as F
from torch import nn

import everydevice as ed

pytestmark = ed.devices("cpu")

FEW = {"sizes": {"n": 6}, "checks": ["reference", "gradient"]}


def vector(t):
    return (t("n"),)


@torch._dynamo.register_backend
def adds_for_subtracts(graph, example_inputs):
    """A vendor's compiler, with a bug."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.sub):
        node.target = torch.add
    graph.recompile()
    return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)


def part_eager(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()


def narrowed(x, start):
    """The compiler gives up, for good, on a start that is a tensor."""
    return torch.narrow(x, 0, start, 1)


def part_given_up(x, start):
    y = x.sin()
    torch._dynamo.graph_break()
    return narrowed(y, start)


def subtracts_in_a_part(x, start):
    y = x.sin()
    torch._dynamo.graph_break()
    return subtract_one_of(y, start)


def subtract_one_of(x, start):
    return x.copy_(torch.sub(x, torch.narrow(x, 0, start, 1)))


def tensor_start_at(size):
    return lambda t: (t("n"), torch.tensor(1) if t.size("n") == size else 1)


test_op = ed.op_suite(lambda x: torch.sub(x * 3, x), vector, sizes={"n": 3}, devices=["cpu", "sim"])
test_many_shapes = ed.op_suite(
    lambda x, text: x * len(text),
    lambda t: (t(2), "a" * t.size("n")),
    sizes={"n": range(1, 13)},  # past torch's limit of recompilations
    checks="reference",
)
test_all_eager = ed.op_suite(torch.compiler.disable(lambda x: x * 2), vector, **FEW)
test_eager_in_place = ed.op_suite(torch.compiler.disable(lambda x: x.mul_(2)), vector, mutates="x", **FEW)
test_eager_number = ed.op_suite(torch.compiler.disable(lambda x: float(x.sum())), vector, **FEW)
test_nothing_to_compile = ed.op_suite(lambda x: x, vector, aliases="x", **FEW)
test_part_eager = ed.op_suite(part_eager, vector, **FEW)
test_one_eager = ed.op_suite(narrowed, tensor_start_at(6), sizes={"n": [6, 7, 8, 9, 40]}, checks="reference")
test_part_given_up = ed.op_suite(part_given_up, tensor_start_at(6), **FEW)
test_part_given_up_at_first = ed.op_suite(
    subtracts_in_a_part, tensor_start_at(40), sizes={"n": [6, 7, 8, 9, 40]}, checks="reference"
)
test_module = ed.module_suite(
    lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), lambda t: t("n", 4), **FEW
)
test_torch_avg_pool1d = ed.op_suite(
    F.avg_pool1d, lambda t: ed.call(t(1, 1, 6), 3, 2, ceil_mode=True), checks=["reference", "gradient"]
)
