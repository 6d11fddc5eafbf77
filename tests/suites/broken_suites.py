"""Kernels that fail, for what test_failures.py reads of the failures."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import everydevice as ed


def matrix(t):
    return (t("rows", "n"),)


def total(x):
    return x.sum(-1)


def suite(op, **keywords):
    return ed.op_suite(op, matrix, **{"reference": total, "checks": "reference", "devices": "cpu"} | keywords)


def first_block(x):
    return x[:, :64].sum(-1)


def slightly_off_when_long(x):
    return x.sum(-1) * (1.01 if x.shape[1] > 1000 else 1)


def two_bugs(x):
    if not x.numel():
        raise RuntimeError("invalid configuration argument")
    return x.nansum(-1)


def forgets_device(x):
    return (x * torch.ones(x.shape[1])).sum(-1)


def unchecked_off_cpu(x, w):
    return x * (w if x.is_cpu else w[:1].expand(x.shape[1]) if w.shape != x.shape[1:] else w)


def warns(x):
    warnings.warn("this kernel is slow", UserWarning, stacklevel=1)
    return x.sum(-1)


def unwritten(x):
    raise NotImplementedError("no kernel yet")


test_tail = suite(first_block)
test_two_bugs = suite(two_bugs)
test_shape = suite(lambda x: x.sum(-1, keepdim=True))
test_unwritten = suite(unwritten)
test_right = suite(lambda x: x.cumsum(-1)[:, -1], reference=lambda x: x[:, 0] + x[:, 1:].sum(-1))
test_forward_only = suite(lambda x: x.detach().sum(-1), checks="gradient")
test_must_differentiate = suite(lambda x: x.detach().sum(-1), checks="gradient", differentiable=True)
test_itself = suite(total, reference=None, checks=["reference", "mutation"], dtypes="float64")
test_refuses_layouts = suite(lambda x: x.view(-1).view(x.shape).sum(-1), checks="layout")
test_loosened_elsewhere = suite(slightly_off_when_long, tolerance={"grad": 0.1})
test_plain_tensors = ed.op_suite(
    lambda x: x * (1 if x.dtype is torch.bfloat16 else 2),
    lambda t: (torch.randn(4, 4),),
    reference=lambda x: x + x,
    dtypes="bfloat16",
    checks="reference",
    devices="cpu",
)
test_device = suite(forgets_device, devices=["cpu", "sim"], sizes={"rows": 2, "n": 3})
test_missing_error = ed.op_suite(
    unchecked_off_cpu, lambda t: (t("rows", "n"), t("n")), checks="errors", devices=["sim", "meta"]
)
test_declared_error = suite(total, checks="errors", errors=[(lambda t: t(2, 3, 4), ValueError)])
test_everywhere = ed.op_suite(
    lambda x: x.softmax(-1), matrix, devices=["cpu", "meta", "sim", "lazy"], sizes={"rows": 2, "n": [1, 5]}
)
test_warns = pytest.mark.filterwarnings("error")(suite(warns, sizes={"rows": 2, "n": 3}))

# Expectations

test_xfail = ed.xfail("cpu", raises=NotImplementedError, match="no kernel")(suite(unwritten))
test_xfail_other_error = ed.xfail("cpu", raises=ValueError)(suite(unwritten))
test_xfail_stale = ed.xfail(checks="reference")(suite(lambda x: x.T.sum(0)))
test_xfail_one_bug = ed.xfail(samples="nan")(suite(two_bugs))
test_skip_samples = ed.skip(samples=["nan", "empty"])(suite(two_bugs))
test_ledger_small = suite(slightly_off_when_long)
test_ledger_large = suite(first_block)


@ed.skip("cpu", dtypes="float16", reason="not yet")
class TestClass:
    test_sum = suite(first_block, dtypes=["float32", "float16"])


# Defects of torch 2.13 that a plain `inputs` line finds

test_torch_avg_pool3d = ed.op_suite(F.avg_pool3d, lambda t: (t(1, 2, 4, 4, 4), 2), devices="cpu")
test_torch_flash_attention = ed.op_suite(
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu,
    lambda t: (t(2, 2, 5, 8), t(2, 2, 5, 8), t(2, 2, 5, 8)),
    devices="cpu",
)
test_torch_channel_shuffle = ed.op_suite(F.channel_shuffle, lambda t: (t(2, 6, 3, 5), 2), devices="meta")
test_torch_conv1d = ed.op_suite(F.conv1d, lambda t: ed.call(t(1, 4, 9), t(4, 2, 2), groups=2), devices="meta")
test_torch_pixel_shuffle = ed.op_suite(F.pixel_shuffle, lambda t: (t(1, 4, 3, 3), 2), devices="lazy")
