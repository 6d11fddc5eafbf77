"""What `--setup` loads in the tests of `everydevice conform`."""

import os
import signal
import time
import types

import torch

LIBRARIES = []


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
