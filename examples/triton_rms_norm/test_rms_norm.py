"""Run `pytest` here, and then `EXAMPLE_BUG=1 pytest`. Without a GPU, Triton's interpreter runs the kernel."""

import torch
from rms_norm import EPS, RMSNorm

import everydevice as ed

ON_GPU = torch.cuda.is_available()


def naive_rms_norm(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS) * w


test_rms_norm = ed.op_suite(
    RMSNorm,
    inputs=lambda t: (t("rows", "n"), t("n")),
    reference=naive_rms_norm,
    devices=["cuda", "rocm"] if ON_GPU else ["cpu"],
    dtypes=["float32", "float16", "bfloat16"] if ON_GPU else ["float32", "float16"],  # the interpreter's
    sizes={"n": ed.size(max=16384)},  # a row must fit in one block
    errors=[ed.error(lambda t: (t(2, 3), t(4)), raises=ValueError, match="must be")],
    budget=0.2,
)
