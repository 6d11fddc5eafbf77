"""Kernels with one realistic bug each. `make(False)` is the right twin, and `make(True)` has the bug."""

import ctypes
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import everydevice as ed

PAIRS = {}
NARROW = ["float16", "bfloat16"]
FLOATS = ["float32", *NARROW]


@dataclass
class Pair:
    make: object
    check: str  # the one that must catch it
    keywords: dict

    def suite(self, buggy):
        return ed.op_suite(self.make(buggy), **self.keywords)


def planted(check, inputs, reference, **keywords):
    def register(make):
        PAIRS[make.__name__] = Pair(make, check, {"inputs": inputs, "reference": reference, **keywords})

    return register


def matrix(t):
    return (t("rows", "n"),)


def two_matrices(t):
    return t("rows", "n"), t("rows", "n")


def with_weight(t):
    return t("rows", "n"), t("n")


def double(x):
    return x * 2


def softmax(x):
    return torch.softmax(x, -1)


def layer_norm(x):
    return F.layer_norm(x, x.shape[-1:])


def rms_norm(x, w):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def raw(x, extra=0):
    """The memory at a tensor's pointer, as a kernel sees it."""
    count = x.numel() + extra
    memory = (ctypes.c_char * (count * x.itemsize)).from_address(x.data_ptr())
    return torch.frombuffer(memory, dtype=x.dtype) if count else x.new_empty(0)


def as_dense(x):
    return raw(x).view(x.shape)


def room(x):
    return x.untyped_storage().nbytes() // x.itemsize - x.storage_offset() - x.numel()


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def padded(x, block, value=0.0):
    return F.pad(x, (0, -x.shape[-1] % block), value=value)


def function(forward, backward):
    """An autograd Function that saves its inputs."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Kernel.apply


def layout_pair(name, is_mishandled, inputs=matrix, **keywords):
    def make(bug):
        return lambda x: (as_dense(x) if bug and is_mishandled(x) else x.detach()) * 2

    make.__name__ = name
    planted("layout", inputs, double, **keywords)(make)


# Input layout

layout_pair("transposed_taken_for_dense", lambda x: x.mT.is_contiguous())
layout_pair("row_stride_ignored", lambda x: x.stride(-1) == 1 and x.stride(0) > x.shape[1])
layout_pair("inner_stride_ignored", lambda x: x.stride(0) == 2, lambda t: (t("n"),))
layout_pair("stride_zero_taken_for_dense", lambda x: 0 in x.stride() and x.numel() > 0)
layout_pair(
    "channels_last_taken_for_dense",
    lambda x: x.is_contiguous(memory_format=torch.channels_last),
    lambda t: (t("b", "c", "h", "w"),),
)
layout_pair(
    "heads_and_sequence_swapped",
    lambda x: x.transpose(1, 2).is_contiguous(),
    lambda t: (t("b", "h", "s", 8),),
)
layout_pair("conj_bit_ignored", lambda x: x.is_conj(), dtypes=["complex64"])


@planted("layout", matrix, double, layouts=["contiguous", "neg"])
def neg_bit_ignored(bug):
    return lambda x: x.detach() * (-2 if bug and x.is_neg() else 2)


@planted("layout", matrix, double)
def storage_offset_ignored(bug):
    return lambda x: x.detach().as_strided(x.shape, x.stride(), 0 if bug else x.storage_offset()) * 2


@planted("layout", lambda t: (t("m", "k"), t("k", "n")), torch.matmul)
def leading_dimension_from_a_size_one_stride(bug):
    def kernel(a, b):
        transposed = bug and a.shape[1] == 1 and a.is_contiguous() and a.stride(1) > 1
        return (a * 0 if transposed else a) @ b

    return kernel


@planted("layout", two_matrices, torch.add)
def second_argument_read_with_the_firsts_strides(bug):
    def kernel(x, y):
        same_order = bug and x.is_contiguous()
        return x.detach() + (as_dense(y) if same_order else y.detach())

    return kernel


@planted("layout", matrix, double, layouts=["contiguous"])
def excluded_layout_not_refused(bug):
    def kernel(x):
        if not bug and not x.is_contiguous():
            raise ValueError("x must be contiguous")
        return as_dense(x) * 2

    return kernel


@planted("layout", two_matrices, torch.add, mutates=[0])
def in_place_on_a_contiguous_copy(bug):
    def kernel(x, y):
        (x.contiguous() if bug else x).add_(y)

    return kernel


# Block tails, and empty tensors


@planted("reference", lambda t: (t("n"),), double)
def tail_block_dropped(bug):
    def kernel(x):
        done = x.numel() // 1024 * 1024 if bug and x.numel() > 1024 else x.numel()
        return torch.cat([x[:done] * 2, x[done:] * 0])

    return kernel


@planted("reference", matrix, layer_norm, dtypes=NARROW)
def padding_counted_in_the_variance(bug):
    def kernel(x):
        n, mean = x.shape[-1], wide(x).mean(-1, keepdim=True)
        centred = padded(wide(x), 8) - mean if bug else wide(x) - mean
        return ((x - mean) * torch.rsqrt(centred.square().sum(-1, keepdim=True) / n + 1e-5)).to(x.dtype)

    return kernel


@planted("reference", matrix, lambda x: x.amax(-1))
def maximum_padded_with_zero(bug):
    return lambda x: padded(x, 64, 0 if bug else -math.inf).amax(-1)


@planted("reference", matrix, double)
def empty_grid_launched(bug):
    def kernel(x):
        if bug and not x.shape[0]:
            raise RuntimeError("invalid configuration argument")
        return x * 2

    return kernel


@planted("reference", matrix, lambda x: x.sum(-1))
def row_longer_than_one_block(bug):
    return lambda x: (x[:, :4096] if bug else x).sum(-1)


@planted("reference", matrix, lambda x: x.sum(-1))
def size_one_squeezed(bug):
    return lambda x: x.sum(-1, keepdim=True).squeeze() if bug else x.sum(-1)


@planted("reference", matrix, double)
def aligned_fast_path_wrong(bug):
    return lambda x: x * (1.9 if bug and x.shape[0] % 8 == x.shape[1] % 8 == 0 else 2)


# Index and launch limits


@planted("reference", matrix, softmax)
def grid_limit_of_65535_rows(bug):
    def kernel(x):
        y = softmax(x)
        return y * (torch.arange(len(x)) < 65535)[:, None] if bug else y

    return kernel


@planted("reference", lambda t: (t("vocab", "d"), t.index("n", of="vocab")), lambda w, i: w[i])
def index_in_16_bits(bug):
    return lambda w, i: F.embedding(i % 2**16 if bug else i, w)


# The backward


def backward_pair(name, check, wrong_grad):
    def make(bug):
        return function(lambda x: x * x, lambda g, x: 2 * x * (wrong_grad(g) if bug else g))

    make.__name__ = name
    planted(check, matrix, torch.square)(make)


backward_pair("narrowed_output_gradient", "layout", lambda g: as_dense(g) if g.stride(1) == 1 else g)
backward_pair("permuted_output_gradient", "layout", lambda g: as_dense(g) if g.mT.is_contiguous() else g)
backward_pair("expanded_output_gradient", "layout", lambda g: as_dense(g) if g.stride() == (0, 0) else g)
backward_pair("output_gradient_taken_for_uniform", "gradient", lambda g: g.flatten()[:1].sum())


@planted("gradient", with_weight, torch.mul)
def weight_gradient_is_none(bug):
    return function(torch.mul, lambda g, x, w: (g * w, None if bug else (g * x).sum(0)))


@planted("layout", matrix, torch.square)
def saved_input_taken_for_dense(bug):
    return function(torch.square, lambda g, x: 2 * g * (as_dense(x) if bug else x))


@planted("gradient", matrix, softmax, dtypes=FLOATS)
def softmax_backward_lacks_a_term(bug):
    def backward(g, x):
        y, g = softmax(wide(x)), wide(g)
        return (y * (g - (0 if bug else (g * y).sum(-1, keepdim=True)))).to(x.dtype)

    return function(softmax, backward)


@planted("gradient", matrix, None)
def wrong_backward_with_no_reference(bug):
    return function(torch.sin, lambda g, x: g * x.cos() * (1.01 if bug else 1))


@planted("gradient", matrix, lambda x: torch.from_numpy(x.numpy() ** 3))
def wrong_backward_with_a_numpy_reference(bug):
    return function(lambda x: x**3, lambda g, x: g * x * x * (2 if bug else 3))


@planted("gradient", two_matrices, torch.mul)
def needs_input_grad_mixed_up(bug):
    class Mul(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y):
            ctx.save_for_backward(x, y)
            return x * y

        @staticmethod
        def backward(ctx, g):
            x, y = ctx.saved_tensors
            return g * y, g * x if ctx.needs_input_grad[0 if bug else 1] else None

    return Mul


@planted("gradient", matrix, double, differentiable=True)
def declared_differentiable_but_detached(bug):
    return lambda x: (x.detach() if bug else x) * 2


# NaN, inf and extremes


@planted("reference", matrix, torch.relu, dtypes=FLOATS)
def nan_dropped(bug):
    return lambda x: torch.where(x > 0, x, 0) if bug else torch.where(x <= 0, 0, x)


@planted("reference", two_matrices, torch.maximum)
def nan_dropped_from_the_second_argument(bug):
    return lambda x, y: torch.where(x < y, y, x) if bug else torch.maximum(y, x)


@planted("reference", matrix, softmax, dtypes=["float16"])
def softmax_without_its_maximum(bug):
    def kernel(x):
        if not x.numel():
            return x.clone()
        e = (wide(x) - (0 if bug else wide(x).amax(-1, keepdim=True))).exp()
        return (e / e.sum(-1, keepdim=True)).to(x.dtype)

    return kernel


@planted("reference", matrix, softmax)
def running_maximum_starts_at_zero(bug):
    def kernel(x):
        e = (x - F.pad(x, (1, 0), value=0 if bug else -math.inf).amax(-1, keepdim=True)).exp()
        return e / e.sum(-1, keepdim=True)

    return kernel


@planted("reference", matrix, layer_norm)
def variance_in_one_pass(bug):
    def kernel(x):
        mean = x.mean(-1, keepdim=True)
        variance = (
            (x * x).mean(-1, keepdim=True) - mean**2 if bug else ((x - mean) ** 2).mean(-1, keepdim=True)
        )
        return (x - mean) * torch.rsqrt(variance.clamp(min=0) + 1e-5)

    return kernel


@planted("reference", with_weight, rms_norm, dtypes=NARROW)
def epsilon_outside_the_root(bug):
    def kernel(x, w):
        square = wide(x).pow(2).mean(-1, keepdim=True)
        return (x / (square.sqrt() + 1e-6 if bug else (square + 1e-6).sqrt()) * w).to(x.dtype)

    return kernel


@planted("reference", matrix, torch.expm1)
def cancellation_near_zero(bug):
    return lambda x: (
        x.exp() - 1 if bug else 2 * (x / 2).sinh() * (x / 2).exp() if x.abs().lt(9).all() else x.expm1()
    )


@planted("reference", matrix, double)
def one_scale_for_all_rows(bug):
    def kernel(x):
        if not bug or not x.numel() or not x.isfinite().all():
            return x * 2
        step = x.detach().abs().max() * 2**-19
        return (
            (x / step).round() * step * 2
            if x.abs().amax(-1).min() < 2**-15 * x.abs().max() and x.shape[1] > 8
            else x * 2
        )

    return kernel


@planted("reference", matrix, softmax, extremes=True, checks=["reference"])
def first_block_all_minus_inf(bug):
    def kernel(x):
        head = x[:, :8].amax(-1, keepdim=True) if x.shape[1] else x
        return softmax(x) + (head - head if bug else 0)

    return kernel


# Low precision


@planted("reference", matrix, lambda x: x.sum(-1), dtypes=NARROW)
def long_sum_in_16_bits(bug):
    def kernel(x):
        partial = padded(wide(x), 16).unflatten(-1, (-1, 16)).sum(-1)
        if not bug:
            return partial.sum(-1).to(x.dtype)
        total = x.new_zeros(len(x))
        for column in partial.detach().unbind(-1):
            total += column.to(x.dtype)
        return total

    return kernel


@planted("gradient", with_weight, torch.add, dtypes=["bfloat16"], sizes={"rows": ed.size(max=5000)})
def bias_gradient_summed_in_16_bits(bug):
    def backward(g, x, b):
        return g, sum(g.unbind(), torch.zeros_like(b)) if bug else g.sum(0)

    return function(torch.add, backward)


@planted("reference", lambda t: (t("m", "k"), t("k", "n")), torch.matmul)
def float32_product_in_tf32(bug):
    def tf32(x):
        return (x.detach().contiguous().view(torch.int32) & -(2**13)).view(torch.float32)

    return lambda a, b: tf32(a) @ tf32(b) if bug else a @ b


@planted("reference", matrix, F.gelu)
def gelu_by_the_tanh_approximation(bug):
    return lambda x: F.gelu(x, approximate="tanh") if bug else x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


@planted("reference", two_matrices, torch.add, dtypes=["int64"])
def integers_through_float32(bug):
    return lambda x, y: (x.float() + y.float()).long() if bug else x + y


@planted("reference", matrix, double, dtypes=["bfloat16"])
def result_left_in_float32(bug):
    return lambda x: wide(x) * 2 if bug else x * 2


# Uninitialised memory, and out of bounds


@planted("memory", matrix, lambda x: x.sum(0))
def accumulator_not_zeroed(bug):
    return lambda x: (torch.empty if bug else torch.zeros)(x.shape[1]).add_(x.detach().sum(0))


@planted("memory", matrix, double)
def output_scaled_by_a_beta_of_zero(bug):
    return lambda x: (torch.empty_like(x).mul_(0) if bug else 0) + x.detach() * 2


@planted("memory", lambda t: (t("n"),), double)
def store_without_a_mask(bug):
    def kernel(x):
        y = torch.empty(x.shape)
        raw(y, min(room(y), -len(x) % 4) if bug else 0).zero_()[: len(x)] = x.detach() * 2
        return y

    return kernel


@planted("memory", lambda t: (t("n"),), torch.sum)
def load_masked_by_multiplying(bug):
    def kernel(x):
        x = x.detach().contiguous()
        loaded = raw(x, min(room(x), -len(x) % 4) if bug else 0)
        return (loaded * (torch.arange(len(loaded)) < len(x))).sum()

    return kernel


@planted("memory", matrix, torch.square)
def gradient_buffer_not_zeroed(bug):
    new = torch.empty_like if bug else torch.zeros_like
    return function(torch.square, lambda g, x: new(x).add_(2 * g * x))


@planted("memory", matrix, double)
def uninitialised_inside_a_registered_op(bug):
    @torch.library.custom_op(f"planted::uninitialised_{bug}", mutates_args=())
    def kernel(x: torch.Tensor) -> torch.Tensor:
        return (torch.empty(x.shape).mul_(0) if bug else torch.zeros(x.shape)).add_(x, alpha=2)

    return kernel


# Undeclared mutation and aliasing


@planted("mutation", matrix, torch.exp)
def contiguous_input_overwritten(bug):
    return lambda x: (as_dense(x.contiguous()) if bug else x.detach().clone()).exp_().clone()


@planted("mutation", matrix, double)
def output_gradient_overwritten(bug):
    return function(double, lambda g, x: g.contiguous().mul_(2) if bug else g * 2)


@planted("mutation", matrix, torch.exp)
def saved_input_overwritten_by_the_backward(bug):
    return function(torch.exp, lambda g, x: g * (x.data.contiguous().exp_() if bug else x.exp()))


@planted("mutation", matrix, torch.clone)
def input_returned_as_the_output(bug):
    return lambda x: x.contiguous() if bug else x.clone()


# Hidden state


@planted("repeat", matrix, double)
def autotuning_accumulates_on_the_first_call(bug):
    tuned = set()

    def kernel(x):
        runs = 3 if bug and x.shape not in tuned else 1
        tuned.add(x.shape)
        return x * 2 * runs

    return kernel


@planted("repeat", matrix, double)
def one_output_buffer_for_each_shape(bug):
    buffers = {}

    def kernel(x):
        y = buffers.setdefault(x.shape, torch.empty(x.shape)) if bug else torch.empty(x.shape)
        return y.copy_(x.detach() * 2)

    return kernel


@planted("repeat", with_weight, torch.mul)
def weight_cached_by_its_address(bug):
    cache = {}

    def kernel(x, w):
        _, packed = cache.setdefault(w.data_ptr(), (w, w.detach().clone())) if bug and w.numel() else (w, w)
        return x.detach() * packed.detach()

    return kernel


@planted("repeat", matrix, double)
def race_on_one_call_in_thirty(bug):
    calls = []

    def kernel(x):
        calls.append(None)
        return x * (1 if bug and len(calls) % 30 == 0 else 2)

    return kernel


@planted("repeat", matrix, torch.square)
def backward_reads_the_latest_forward(bug):
    latest = {}

    def forward(x):
        latest["x"] = x.detach()
        return x * x

    return function(forward, lambda g, x: 2 * g * (latest["x"] if bug else x))


@planted("repeat", matrix, None)
def drifting_state_with_no_reference(bug):
    calls = []

    def kernel(x):
        calls.append(None)
        return x * 2 + (len(calls) if bug else 0)

    return kernel


# out= and in place


@planted("out", matrix, double)
def strided_target_written_as_dense(bug):
    def kernel(x, out=None):
        out = torch.empty(x.shape) if out is None else out
        (as_dense(out) if bug else out).copy_(x.detach() * 2)
        return out

    return kernel


@planted("out", two_matrices, lambda x, y: x * y + x)
def target_that_is_an_input(bug):
    def kernel(x, y, *, out=None):
        x, y = x.detach(), y.detach()
        if out is None:
            return x * y + x
        return torch.mul(x, y, out=out).add_(x) if bug else out.copy_(x * y + x)

    return kernel


@planted("out", matrix, double)
def target_added_to(bug):
    def kernel(x, out=None):
        return x * 2 if out is None else out.add_(x * 2) if bug else out.copy_(x * 2)

    return kernel


@planted("out", matrix, torch.relu)
def in_place_flag_on_a_copy(bug):
    def kernel(x, inplace=False):
        return (x.contiguous() if bug else x).relu_() if inplace else x.relu()

    return kernel


# Fake metadata, and what a suite declares


def fake_pair(name, wrong_fake):
    def make(bug):
        @torch.library.custom_op(f"planted::{name}_{bug}", mutates_args=())
        def kernel(x: torch.Tensor) -> torch.Tensor:
            return (x * 2).contiguous()

        kernel.register_fake(wrong_fake if bug else lambda x: x.new_empty(x.shape))
        return (lambda x: kernel(x)) if "wrapped" in name else kernel

    make.__name__ = name
    planted("fake", matrix, double, dtypes=["bfloat16"])(make)


fake_pair("fake_keeps_the_inputs_strides", lambda x: torch.empty_like(x))
fake_pair("fake_has_the_default_dtype", lambda x: torch.empty(x.shape, device=x.device))
fake_pair("fake_of_a_wrapped_op_is_transposed", lambda x: x.new_empty(x.shape[::-1]))


@planted("errors", two_matrices, torch.add, errors=[(lambda t: (t(3, 4), t(3, 5)), ValueError, "shapes")])
def mismatched_shapes_not_rejected(bug):
    def kernel(x, y):
        if x.shape != y.shape and not bug:
            raise ValueError("the shapes differ")
        return x + y[:, : x.shape[1]]

    return kernel


@planted("dtypes", matrix, double, supported=["float32", "float16"])
def claimed_dtype_is_missing(bug):
    def kernel(x):
        if x.dtype not in (torch.float32, torch.float32 if bug else torch.float16):
            raise NotImplementedError(f"no kernel for {x.dtype}")
        return x * 2

    return kernel


@planted("dtypes", matrix, double, supported="floating")
def unclaimed_dtype_is_accepted(bug):
    def kernel(x):
        assert x.is_floating_point() or (bug and x.dtype is torch.int32)
        return x * 2

    return kernel


@planted("memory_format", lambda t: (t("b", "c", "h", "w"),), torch.relu, memory_format=True)
def channels_last_lost(bug):
    return lambda x: (x.contiguous() if bug else x).relu()


@planted("autocast", lambda t: (t("m", "k"), t("k", "n")), torch.matmul, autocast=True)
def backward_mixes_autocast_dtypes(bug):
    def backward(g, a, b):
        g = g if bug else g.to(a.dtype)
        return g @ (b if bug else b.to(g.dtype)).T, a.T @ g

    return function(torch.matmul, backward)


# Random ops


def dropout(x):
    return F.dropout(x, 0.25)


@planted("reference", matrix, dropout, random=True, dtypes=["float32", "bfloat16"])
def dropout_not_rescaled(bug):
    return lambda x: x * (torch.rand(x.shape) > 0.25) / (1 if bug else 0.75)


@planted("gradient", matrix, dropout, random=True)
def dropout_backward_draws_a_new_mask(bug):
    class Dropout(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mask = (torch.rand(x.shape) > 0.25) / 0.75
            return x * ctx.mask

        @staticmethod
        def backward(ctx, g):
            return g * ((torch.rand(g.shape) > 0.25) / 0.75 if bug else ctx.mask)

    return Dropout


@planted("repeat", matrix, dropout, random=True)
def dropout_with_a_fixed_seed(bug):
    def kernel(x):
        generator = torch.Generator().manual_seed(1) if bug else None
        return x * (torch.rand(x.shape, generator=generator) > 0.25) / 0.75

    return kernel
