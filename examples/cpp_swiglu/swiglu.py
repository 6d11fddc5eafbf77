"""Builds swiglu.cpp, and registers its fake and its backward. `EXAMPLE_BUG=1` compiles a bug in."""

import os
from pathlib import Path

import torch
from torch.utils import cpp_extension

HAS_BUG = os.environ.get("EXAMPLE_BUG") == "1"

cpp_extension.load(
    "example_swiglu_bug" if HAS_BUG else "example_swiglu",
    [str(Path(__file__).with_name("swiglu.cpp"))],
    extra_cflags=["-DEXAMPLE_BUG"] if HAS_BUG else [],
    is_python_module=False,
)
swiglu = torch.ops.example.swiglu


@torch.library.register_fake("example::swiglu")
def _fake(gate, up):
    torch._check(gate.shape == up.shape, lambda: "gate and up must have the same shape")
    return gate.new_empty(gate.shape)


def _save(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _backward(ctx, grad):
    gate, up = ctx.saved_tensors
    return torch.ops.aten.silu_backward(grad * up, gate), swiglu(gate, grad)


torch.library.register_autograd("example::swiglu", _backward, setup_context=_save)
