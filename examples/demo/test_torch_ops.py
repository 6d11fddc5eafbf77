"""Suites on torch's own ops. The second finds a real defect of torch 2.13."""

import torch
import torch.nn.functional as F

import everydevice as ed

test_rms_norm = ed.op_suite(
    lambda x, w: F.rms_norm(x, w.shape, w, eps=1e-6),
    inputs=lambda t: (t("rows", "n"), t("n")),
    reference=lambda x, w: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w,
    dtypes=["float32", "bfloat16"],
    devices=["cpu", "meta", "sim"],
)

test_avg_pool3d = ed.op_suite(
    F.avg_pool3d,
    inputs=lambda t: (t(1, 2, 4, 4, 4), 2),
    reference=lambda x, k: x.unfold(2, k, k).unfold(3, k, k).unfold(4, k, k).mean((-3, -2, -1)),
    devices=["cpu", "meta"],
)
