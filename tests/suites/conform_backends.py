"""What `--setup` loads in the tests of `everydevice conform`."""

import os
import signal
import time
import types

import torch

LIBRARIES = []
COMPOSITE = torch._C.DispatchKey.CompositeExplicitAutograd


def faulty():
    """sim, with one fault of each kind."""
    from everydevice.backends import sim

    sim.load()
    library = torch.library.Library("aten", "IMPL")
    LIBRARIES.append(library)

    def lacking(x):
        raise NotImplementedError("no kernel for sin")

    def lenient_dot(a, b):
        size = min(a.numel(), b.numel())
        return (a.flatten()[:size] * b.flatten()[:size]).sum()

    def clamping_take(x, index):
        return x.cpu().take(index.cpu().clamp(-x.numel(), x.numel() - 1)).to(x.device)

    def blind_to_step2(x):
        return x.cpu().sqrt().mul(1 + (x.dim() > 0 and x.stride(-1) == 2)).to(x.device)

    def broken(x):
        raise RuntimeError("this CPU has no sinh")

    kernels = {
        "sin": lacking,
        "cos": lambda x: x.cpu().cos().mul(1.01).to(x.device),
        "logical_not": lambda x: torch.zeros_like(x, dtype=torch.bool),  # right on every random sample
        "tan": lambda x: x.cpu().tan().double().to(x.device),
        "dot": lenient_dot,
        "take": clamping_take,
        "sqrt": blind_to_step2,
        "isnan": lambda x: (x.cpu().isnan() & x.is_contiguous()).to(x.device),  # right on ordinary values
        "exp": lambda x: os.kill(os.getpid(), signal.SIGSEGV),
        "tanh": lambda x: time.sleep(600),
    }
    for name, kernel in kernels.items():
        if name not in os.environ.get("MENDED", "").split():
            library.impl(name, kernel, "PrivateUse1")
    library.impl("sinh", broken, "CPU")


def other_choices():
    """sim, choosing otherwise than the CPU where that is open. $SLIP plants a bug."""
    from everydevice.backends import sim

    sim.load()
    library = torch.library.Library("aten", "IMPL")
    LIBRARIES.append(library)
    slip = os.environ.get("SLIP")

    def from_the_end(select, x, dim):
        host = x.cpu()
        if not host.dim() or not host.numel():
            return tuple(each.to(x.device) for each in select(host))
        values, indices = select(host.flip(dim))
        if slip != "unflipped":
            indices = host.shape[dim] - 1 - indices
        if slip == "repeated" and values.dim() == host.dim():  # each is the first that holds its value
            equal = values.movedim(dim, -1).unsqueeze(-1) == host.movedim(dim, -1).unsqueeze(-2)
            indices = equal.byte().argmax(-1).movedim(-1, dim)
        if slip == "lost" and (host.sort(dim).values.diff(dim=dim) == 0).any():
            indices = torch.full_like(indices, -1)
        return values.to(x.device), indices.to(x.device)

    def sort(x, *, stable=None, dim=-1, descending=False):
        if stable and slip != ("unstable down" if descending else "unstable up"):
            return tuple(t.to(x.device) for t in x.cpu().sort(stable=True, dim=dim, descending=descending))
        return from_the_end(lambda host: host.sort(dim, descending), x, dim)

    def topk(x, k, dim=-1, largest=True, sorted=True):
        return from_the_end(lambda host: host.topk(k, dim, largest, sorted), x, dim)

    def kthvalue(x, k, dim=-1, keepdim=False):
        return from_the_end(lambda host: host.kthvalue(k, dim, keepdim), x, dim)

    def reduction(op):
        return lambda x, dim=-1, keepdim=False: from_the_end(lambda host: op(host, dim, keepdim), x, dim)

    def saturating_cast(x, dtype=None, **rest):
        if dtype in (torch.int8, torch.int64) and x.is_floating_point():
            x = x.nan_to_num(0, 127, -128) * (slip != "spreading" or bool(x.isfinite().all()))
        return torch.ops.aten._to_copy.default._op_dk(COMPOSITE, x, dtype=dtype, **rest)

    def last_argmax(x, dim=None, keepdim=False):
        if dim is None:
            return x.cpu().argmax(keepdim=keepdim).to(x.device)
        return from_the_end(lambda host: host.max(dim, keepdim), x, dim)[1]

    def steep_mode(x, dim=-1, keepdim=False):
        with torch._C._AutoDispatchBelowAutograd():
            values, indices = torch.mode(x, dim, keepdim)
        picked = x.gather(dim, indices if keepdim or not x.dim() else indices.unsqueeze(dim))
        return values + 2 * (picked - picked.detach()).view_as(values), indices

    if slip == "last":
        library.impl("argmax", last_argmax, "PrivateUse1")
    if slip == "strict":
        library.impl("ge.Tensor", torch.gt, "PrivateUse1")
    if slip == "steep":
        library.impl("mode", steep_mode, "AutogradPrivateUse1")
    kernels = {
        "sort.stable": sort,
        "topk": topk,
        "kthvalue": kthvalue,
        "mode": reduction(torch.mode),
        "median.dim": reduction(torch.median),
        "nanmedian.dim": reduction(torch.nanmedian),
        "_to_copy": saturating_cast,
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")


def npu():
    """A vendor's first day: memory, copies and one kernel."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    module = types.ModuleType("torch.npu")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        is_initialized=lambda: True,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    _setup_privateuseone_for_python_backend("npu", module)
    library = torch.library.Library("aten", "IMPL")
    LIBRARIES.append(library)

    def empty(size, *strides, dtype=None, **ignored):
        tensor = torch._C._acc.create_empty_tensor(size, dtype or torch.float32)
        tensor.untyped_storage().values = torch.zeros(size, dtype=dtype)
        return tensor

    def values(tensor):
        return tensor if tensor.is_cpu else tensor.untyped_storage().values

    def copy(source, target, non_blocking=False):
        values(target).copy_(values(source))
        return target

    library.impl("empty.memory_format", empty, "PrivateUse1")
    library.impl("empty_strided", empty, "PrivateUse1")
    library.impl("_copy_from", copy, "PrivateUse1")
    library.impl("neg", lambda x: values(x).neg().to(x.device), "PrivateUse1")
