"""Drawing tensors beside `hypothesis.extra.numpy`, and the plain checks beside what they replace."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import everydevice as ed
from benchmarks.harness import Figure, side_by_side
from everydevice.strategies import tensors

EXAMPLES = 100


def drawing(strategy):
    """A whole test, so Hypothesis's own cost for each example is on both sides."""

    @settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def test(x):
        pass

    return test


def by_numpy(side):
    return arrays(np.float32, (side, side), elements=st.floats(-16, 16, width=32)).map(torch.from_numpy)


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, eps=1e-6)


def formula(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def by_hand(x, weight):
    torch.testing.assert_close(rms_norm(x, weight), formula(x.double(), weight.double()).float())


def figures(folder):
    for side, goal in ((4, None), (64, 2), (512, 2)):
        ours, peer = side_by_side(drawing(tensors(side, side)), drawing(by_numpy(side)))
        name = f"drawing {side} x {side}"
        yield Figure(name, ours / EXAMPLES, "extra.numpy and from_numpy", peer / EXAMPLES, faster=goal)

    torch.manual_seed(0)
    for side in (8, 64, 1024):
        inputs = torch.randn(side, side), torch.randn(side)
        wide = tuple(x.double().requires_grad_() for x in inputs)
        ours, peer = side_by_side(
            partial(ed.check_reference, rms_norm, inputs, formula), partial(by_hand, *inputs), rounds=9
        )
        yield Figure(f"check_reference, {side} x {side}", ours, "float64 and torch's assert_close", peer)
        ours, referenced, fast = side_by_side(
            partial(ed.check_gradients, rms_norm, wide),
            partial(ed.check_gradients, rms_norm, wide, formula),
            partial(torch.autograd.gradcheck, rms_norm, wide, fast_mode=True),
        )
        name = f"check_gradients, {side} x {side}"
        yield Figure(name, ours, "gradcheck(fast_mode=True)", fast)
        yield Figure(f"{name}, with a reference", referenced, "gradcheck(fast_mode=True)", fast)
        if side <= 64:  # its Jacobian would take terabytes
            (peer,) = side_by_side(partial(torch.autograd.gradcheck, rms_norm, wide), rounds=1)
            yield Figure(name, ours, "gradcheck", peer, faster=2)
