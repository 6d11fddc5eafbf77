"""Run `pytest` here, and then `EXAMPLE_BUG=1 pytest`. It needs a C++ compiler, ninja and setuptools."""

import torch
from swiglu import swiglu

import everydevice as ed

test_swiglu = ed.op_suite(
    swiglu,
    inputs=lambda t: (t("rows", "n"), t("rows", "n")),
    reference=lambda gate, up: gate * torch.sigmoid(gate) * up,
    devices=["cpu", "meta"],
    dtypes=["float32", "bfloat16"],
    supported="floating",
    errors=[ed.error(lambda t: (t(2, 3), t(3, 2)), raises=RuntimeError, match="same shape")],
)
