"""Source of stand-in backends, for projects that tests write."""

# A real PrivateUse1 device that can make tensors and no more. Its "kernels" fail late, as a GPU's do.
NPU = """
    import types
    import torch
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    queued, seeds = [], []

    def synchronize():
        if queued:
            raise RuntimeError(queued.pop())

    def load(count=1):
        module = types.ModuleType("torch.npu")
        vars(module).update(
            is_available=lambda: count > 0, device_count=lambda: count, is_initialized=lambda: True,
            get_device_name=lambda index: "Acme N1", synchronize=synchronize, manual_seed_all=seeds.append,
            _is_in_bad_fork=lambda: False,
        )
        _setup_privateuseone_for_python_backend("npu", module)

        @torch.library.impl("aten::empty.memory_format", "privateuseone")
        def empty(size, dtype=None, **ignored):
            return torch._C._acc.create_empty_tensor(size, dtype or torch.float32)

    def load_without_hardware():
        load(count=0)
"""

# torch.cuda as a two-GPU build answers, with a record of whether its runtime was started.
GPU = """
    import os, types
    import torch

    state = types.SimpleNamespace(started=False, index=0, seeds=[])

    def start(result=None):
        state.started = True
        return result

    def set_device(index):
        state.index = start(index)

    def empty(*args, device=None, real=torch.empty, **kwargs):
        if device == "cuda":
            return start(types.SimpleNamespace(device=torch.device("cuda", state.index)))
        return real(*args, device=device, **kwargs)

    torch.empty = empty
    torch.version.hip = os.environ.get("FAKE_HIP")
    torch.backends.cuda.is_built = lambda: True
    vars(torch.cuda).update(
        device_count=lambda: int(os.environ.get("FAKE_GPUS", 2)), is_available=lambda: start(True),
        is_initialized=lambda: state.started, get_device_name=lambda index: start("Runtime G1"),
        current_device=lambda: start(state.index), set_device=set_device, synchronize=start,
        manual_seed_all=state.seeds.append,
    )
"""


def install(project, group, name, target):
    """Declare an entry point, as an installed package does. Returns the environment that sees it."""
    project.write("site/acme-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    project.write("site/acme-1.0.dist-info/entry_points.txt", f"[{group}]\n{name} = {target}\n")
    project.write("site/acme.py", NPU)
    return {"PYTHONPATH": str(project.root / "site")}
