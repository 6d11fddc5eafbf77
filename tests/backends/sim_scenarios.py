"""What `sim` must do. It takes the process's PrivateUse1 slot, so test_sim.py runs this file in another."""

import copy
import gc
import io
import os
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import everydevice as ed
from everydevice.backends import sim

SIM = sim.load()


def on_sim(*shape, **options):
    return torch.randn(*shape, device=SIM, **options)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.calls.append((str(op), result))
        return result


def test_load_again_returns_the_device():
    assert sim.load() == torch.device("sim:0") == torch.ones(1, device="sim").device


def test_mixed_devices_are_refused():
    x, index = on_sim(3, 3), torch.tensor([0, 2])
    for mistake in (
        lambda: x + torch.ones(3),
        lambda: torch.ones(3) * x[0, 0],
        lambda: x @ torch.ones(3, 3),
        lambda: torch.cat([x, torch.ones(3, 3)]),
        lambda: nn.Linear(3, 3)(x),
        lambda: nn.Conv1d(3, 3, 1)(x),
        lambda: x.index_select(0, index),
        lambda: F.embedding(index, x),
        lambda: x.masked_fill(torch.eye(3, dtype=torch.bool), 0),
        lambda: torch.ones(3)[index.to(SIM)],
        lambda: x.__setitem__(index, torch.ones(2, 3)),
        lambda: torch.tensor(1.0).add_(x[0, 0]),
        lambda: torch.add(x, x, out=torch.empty(3, 3)),
        lambda: torch.empty(0).set_(x),
        lambda: torch.empty(0, device=SIM).set_(torch.ones(3)),
    ):
        with pytest.raises(RuntimeError, match="device"):
            mistake()


def test_cpu_scalars_and_indices_are_allowed():
    x = torch.arange(3.0, device=SIM)
    x[torch.tensor([0])] = torch.tensor(5.0)
    same((torch.tensor(2.0) * x)[torch.tensor([2, 0])], torch.tensor([4.0, 10.0]))
    assert torch.empty(1).fill_(x[0]).tolist() == [5]
    assert x[torch.tensor([True, False, True])].device == SIM
    assert (x.half() % 2.5).dtype == (2.5 - x[0].half()).dtype == torch.float16


def test_numpy_and_a_second_index_are_refused():
    with pytest.raises(TypeError, match="sim:0"):
        on_sim(2).numpy()
    for place in (lambda: torch.ones(1, device="sim:1"), lambda: torch.ones(1).to("sim:1")):
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            place()


def test_transfers_copy():
    host = torch.zeros(3)
    there = host.to(SIM, non_blocking=True)
    back = there.to("cpu", non_blocking=True)
    there += 1
    assert (host.tolist(), there.tolist(), back.tolist()) == ([0] * 3, [1] * 3, [0] * 3)
    assert there.to("meta").is_meta
    image = torch.ones(2, 3, 4, 5).to(SIM, torch.float16, memory_format=torch.channels_last)
    assert (image.cpu().stride(), image.double().stride(), image.dtype) == (
        *[(60, 1, 15, 3)] * 2,
        torch.float16,
    )
    with pytest.raises(RuntimeError, match="different layout"):
        torch.ops.aten._to_copy(there, layout=torch.sparse_coo)


def test_views_share_memory_and_keep_strides():
    x = torch.zeros(4, 6, device=SIM)
    view = x.T[1::2, 1:]
    view += 1
    assert (view.stride(), view.storage_offset(), x.sum().item()) == ((2, 6), 7, 9)
    assert view.data_ptr() == x.data_ptr() + 7 * 4
    image = on_sim(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert image.relu().is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(4, 6).add_(1)


def test_conjugate_and_negative_bits():
    z = on_sim(3, 3, dtype=torch.complex64)
    assert z.conj().is_conj() and z.conj().imag.is_neg()
    same(z.conj() @ z, z.cpu().conj() @ z.cpu())
    same(z.conj().imag.cpu(), -z.cpu().imag)


def test_conjugating_into_a_target():
    a, b = torch.randn(2, 3, 3, dtype=torch.cfloat)
    factors = torch.linalg.lu_factor(a)
    out = torch.zeros_like(b, device=SIM)
    torch.linalg.lu_solve(*(part.to(SIM) for part in factors), b.to(SIM), left=False, out=out)
    same(out, torch.linalg.lu_solve(*factors, b, left=False))
    same(a.to(SIM).conj_physical_(), a.conj())


def test_views_follow_a_resize():
    x = torch.ones(2, device=SIM)
    view = x[:1]
    x.resize_(10_000).fill_(7)
    assert view.item() == 7
    assert torch.add(x, 1, out=torch.empty(0, device=SIM)).shape == (10_000,)
    assert torch.mode(x, out=(x.new_empty(0), x.new_empty(0, dtype=torch.long))).values == 7


def test_storages():
    x = torch.arange(4, dtype=torch.uint8, device=SIM)
    storage = x.untyped_storage()
    assert storage.device == storage.clone().device == storage.new().device == SIM
    assert storage[1:3].cpu().tolist() == [1, 2]
    if hasattr(storage, "_swap_data_ptr_"):
        storage.resize_(8)
        assert (storage.nbytes(), x.tolist()) == (8, [0, 1, 2, 3])


def test_memory_is_freed_without_the_collector():
    gc.disable()
    try:
        x = on_sim(3) + 1
        host = weakref.ref(x.untyped_storage().sim_host)
        del x
        assert host() is None
    finally:
        gc.enable()


def test_copies_and_files_keep_the_device_and_sharing():
    base = on_sim(4)
    file = io.BytesIO()
    torch.save([base, base[2:]], file)
    for whole, part in (copy.deepcopy([base, base[2:]]), torch.load(io.BytesIO(file.getvalue()))):
        torch.testing.assert_close(whole, base)
        part.zero_()
        assert whole[3] == 0 != base[3]
    torch.testing.assert_close(pickle.loads(pickle.dumps(base)), base)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].is_cpu


def test_modules_match_the_cpu_forward_and_backward():
    for module in (
        nn.LSTM(8, 4, 2, bidirectional=True),
        nn.GRU(8, 4),
        nn.RNN(8, 4),
        nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
        nn.Sequential(nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d(4), nn.MaxPool1d(2)),
    ):
        x = torch.randn(5, 3, 8)
        results = []
        for twin, device in ((module, "cpu"), (copy.deepcopy(module).to(SIM), SIM)):
            out = twin(x.to(device))
            out = out[0] if isinstance(out, tuple) else out
            results.append([out, *torch.autograd.grad(out.sin().sum(), list(twin.parameters()))])
        assert all(tensor.device == SIM for tensor in results[1])
        same(results[1], results[0])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_padded_encoder_matches_the_cpu():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        actual = encoder.to(SIM)(x.to(SIM), src_key_padding_mask=padding.to(SIM))
    assert actual.device == SIM
    same(actual, expected)


def test_moving_a_module_keeps_its_parameters_and_their_ties():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = module[1].weight = module[0].weight
    for device in (SIM, torch.device("cpu")):
        module.to(device)(torch.ones(2, device=device)).sum().backward()
        assert module[0].weight is module[1].weight is weight
        assert weight.device == weight.grad.device == device


def test_accelerator_calls():
    assert torch.accelerator.current_accelerator().type == "sim"
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    assert torch.accelerator.memory_allocated() == 0


def test_packed_sequences():
    x, gru = torch.randn(4, 2, 3), nn.GRU(3, 3)
    pack = nn.utils.rnn.pack_padded_sequence
    expected = gru(pack(x, [2, 4], enforce_sorted=False))[1]
    same(gru.to(SIM)(pack(x.to(SIM), [2, 4], enforce_sorted=False))[1], expected)


def test_optimizers_match_the_cpu():
    for options in ({}, {"foreach": True}, {"fused": True}):
        weights = [torch.ones(3, device=device, requires_grad=True) for device in (SIM, "cpu")]
        for weight in weights:
            optimizer = torch.optim.AdamW([weight], lr=0.1, **options)
            for _ in range(2):
                weight.square().sum().backward()
                nn.utils.clip_grad_norm_([weight], 1.0)
                optimizer.step()
        same(*weights)


def test_gradcheck_in_both_modes():
    x = on_sim(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: (x * x.sin()).softmax(0), x, check_forward_ad=True)
    same(torch.func.vmap(torch.func.grad(torch.sin))(x), x.cos())


def test_custom_op_with_a_cpu_kernel():
    @torch.library.custom_op("scenario::double_", mutates_args=["x"], device_types="cpu")
    def double_(x: torch.Tensor) -> None:
        x.numpy()[:] *= 2

    @torch.library.custom_op("scenario::triple", mutates_args=[], device_types="cpu")
    def triple(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(3 * x.numpy())

    triple.register_autograd(lambda ctx, gradient: triple(gradient.contiguous()))
    x = torch.ones(2, device=SIM)
    double_(x)
    y = triple(x.requires_grad_())
    y.sum().backward()
    assert (y.device, y.tolist(), x.grad.tolist()) == (SIM, [6, 6], [3, 3])


def test_custom_op_for_another_device_is_not_implemented():
    @torch.library.custom_op("scenario::cuda_only", mutates_args=[], device_types="cuda")
    def cuda_only(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with pytest.raises(NotImplementedError, match=r"scenario::cuda_only.*sim"):
        cuda_only(on_sim(2))


def test_sparse_is_not_implemented():
    for make in (lambda: on_sim(2).to_sparse(), lambda: torch.ones(2).to_sparse().to(SIM)):
        with pytest.raises(NotImplementedError):
            make()


@pytest.mark.filterwarnings("ignore:.*once for all operators")
def test_a_kernel_can_be_replaced_and_comes_back():
    x = torch.zeros(2, device=SIM)
    library = torch.library.Library("aten", "IMPL")
    library.impl("cos", lambda x: x.sin(), "PrivateUse1")
    assert (x.cos().tolist(), x.cpu().cos().tolist()) == ([0, 0], [1, 1])
    del library
    assert x.cos().tolist() == [1, 1]


def test_random_state_is_seeded_and_apart_from_the_cpus():
    def draws():
        return torch.cat([on_sim(4), F.dropout(torch.ones(64, device=SIM))]).tolist()

    torch.manual_seed(3)
    cpu_state = torch.get_rng_state()
    first, second = draws(), draws()
    assert first != second
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.manual_seed(3)
    with torch.random.fork_rng(device_type="sim"):
        assert draws() == first
    assert draws() == first


def test_generators():
    generator = torch.Generator(device=SIM).manual_seed(1)
    twin, state = copy.deepcopy(generator), torch.sim.get_rng_state()
    assert generator.device == twin.device == SIM
    assert torch.equal(on_sim(4, generator=generator), on_sim(4, generator=twin))
    assert torch.equal(torch.sim.get_rng_state(), state)
    with pytest.raises(RuntimeError, match="Expected a 'sim' device type for generator"):
        on_sim(4, generator=torch.Generator())
    assert isinstance(torch.default_generator, torch.Generator) and isinstance(generator, torch.Generator)


def test_autocast():
    linear, x = nn.Linear(3, 3, device=SIM), on_sim(2, 3)
    with torch.autocast("sim", dtype=torch.bfloat16):
        y = linear(x)
        assert (y.dtype, y.relu().dtype, y.softmax(0).dtype) == (torch.bfloat16,) * 2 + (torch.float32,)
        assert torch.dot(y[0], x[0]).dtype == (x.cpu() @ x.cpu().T).dtype == torch.float32
        assert (x.double() @ x.double().T).dtype == torch.float64
    y.sum().backward()
    assert linear.weight.grad.dtype == torch.float32
    with torch.autocast("cpu"):
        assert linear(x).dtype == F.conv1d(x, x[:, None].mT.expand(2, 3, 1)[:, :2]).dtype == torch.float32


def test_default_device():
    with torch.device(SIM):
        linear = nn.Linear(2, 2)
        linear(torch.ones(2)).sum().backward()
    assert linear.weight.grad.device == SIM


def test_modes_and_the_profiler_see_no_inner_calls():
    x = on_sim(2)
    with Recorder() as recorder:
        x.sin().add_(x)
    assert [name for name, _ in recorder.calls] == ["aten.sin.default", "aten.add_.Tensor"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        x.sin().add_(x)
    assert [event.name for event in profile.events()] == ["aten::sin", "aten::add_"]


def test_fake_tensors():
    x = on_sim(2, 3)
    with torch._subclasses.FakeTensorMode() as mode:
        y = mode.from_tensor(x) @ torch.ones(3, 5, device=SIM)
    assert (y.shape, y.device) == ((2, 5), SIM)


def test_compile():
    linear, x = nn.Linear(3, 3, device=SIM), on_sim(2, 3, requires_grad=True)

    def run(x):
        return linear(x).tanh().sum()

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(run(x), x))


def backward_works():
    x = torch.ones(2, device=SIM, requires_grad=True)
    (x * x).sum().backward()
    return x.grad.tolist() == [2, 2]


def test_backward_in_another_thread():
    results = []
    thread = threading.Thread(target=lambda: results.append(backward_works()))
    thread.start()
    thread.join()
    assert results == [True]


@pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="cannot fork")
def test_backward_in_a_forked_child():
    assert backward_works()
    if (child := os.fork()) == 0:
        status = 1
        try:
            status = int(not backward_works())
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_cpu_code_still_works():
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=4, shuffle=True, pin_memory=True)
    assert sorted(next(iter(loader)).tolist()) == [0, 1, 2, 3]
    assert torch.UntypedStorage(3).resize_(5).new().device.type == "cpu"
    assert pickle.loads(pickle.dumps(torch.Generator().manual_seed(4))).initial_seed() == 4


def test_assert_close_copies_nothing_to_the_host_for_a_pass():
    for expected in (on_sim(3), on_sim(300, 200).T, torch.arange(9, device=SIM), on_sim(4) / 0):
        actual = expected.clone()
        with Recorder() as recorder:
            ed.assert_close(actual, expected)
            ed.assert_close([actual, 1], [expected.double(), 1], check_dtype=False)
        results = [result for _, result in recorder.calls if isinstance(result, torch.Tensor)]
        assert results and all(result.device == SIM for result in results if result.numel())


def test_assert_close_describes_a_mismatch():
    expected = on_sim(4, 8, requires_grad=True)
    actual = expected + (torch.arange(8, device=SIM) >= 5)
    for other, options in ((expected, {}), (expected.cpu(), {"check_device": False})):
        with pytest.raises(AssertionError, match="only the last 3 columns"):
            ed.assert_close(actual, other, **options)
    with pytest.raises(AssertionError, match="'device' do not match"):
        ed.assert_close(expected.cpu(), expected)
