"""torch's own ops, each beside a formula written without it. The numerical rule is calibrated on these."""

import math

import torch
import torch.nn.functional as F

import everydevice as ed

OPS = {}


def op(kernel, inputs, **keywords):
    def register(formula):
        OPS[formula.__name__] = (kernel, formula, inputs, keywords)
        return formula

    return register


def matrix(t):
    return (t("rows", "n"),)


def two_matrices(t):
    return t("rows", "n"), t("rows", "n")


def shifted(x):
    return x - x.amax(-1, keepdim=True).detach()


def logistic(x):
    small = torch.exp(-x.abs())
    return torch.where(x < 0, small, 1) / (1 + small)


@op(lambda x: torch.softmax(x, -1), matrix)
def softmax(x):
    e = shifted(x).exp()
    return e / e.sum(-1, keepdim=True)


@op(lambda x: torch.log_softmax(x, -1), matrix)
def log_softmax(x):
    return shifted(x) - shifted(x).exp().sum(-1, keepdim=True).log()


@op(lambda x: torch.logsumexp(x, -1), matrix)
def logsumexp(x):
    return x.amax(-1).detach() + shifted(x).exp().sum(-1).log()


@op(lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b), lambda t: (t("rows", "n"), t("n"), t("n")))
def layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * w + b


@op(lambda x, w: F.rms_norm(x, x.shape[-1:], w, 1e-6), lambda t: (t("rows", "n"), t("n")))
def rms_norm(x, w):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * w


@op(lambda x: F.group_norm(x, 2), lambda t: (t("batch", 4, "n"),), sizes={"n": ed.size(min=1)})
def group_norm(x):
    groups = x.unflatten(1, (2, 2))
    centred = groups - groups.mean((2, 3), keepdim=True)
    return (centred / (centred.square().mean((2, 3), keepdim=True) + 1e-5).sqrt()).flatten(1, 2)


@op(
    lambda x: F.batch_norm(x, None, None, training=True),
    matrix,
    sizes={"rows": ed.size(min=2), "n": ed.size(min=1)},
)
def batch_norm(x):
    centred = x - x.mean(0)
    return centred / (centred.square().mean(0) + 1e-5).sqrt()


@op(lambda x: F.normalize(x, dim=-1), matrix)
def normalize(x):
    return x / x.square().sum(-1, keepdim=True).sqrt().clamp(min=1e-12)


@op(F.gelu, matrix)
def gelu(x):
    return x * torch.erfc(-x / math.sqrt(2)) / 2


@op(lambda x: F.gelu(x, approximate="tanh"), matrix)
def gelu_tanh(x):
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


@op(F.silu, matrix)
def silu(x):
    return x / (1 + torch.exp(-x))


@op(torch.sigmoid, matrix)
def sigmoid(x):
    return 1 / (1 + torch.exp(-x))


@op(F.softplus, matrix)
def softplus(x):
    return torch.log(1 + torch.exp(x))


@op(F.mish, matrix)
def mish(x):
    return x * torch.tanh(torch.log1p(torch.exp(x)))


@op(F.elu, matrix)
def elu(x):
    return torch.where(x > 0, x, x.clamp(max=0).exp() - 1)


@op(F.leaky_relu, matrix)
def leaky_relu(x):
    return torch.where(x > 0, x, x / 100)


@op(F.logsigmoid, matrix)
def logsigmoid(x):
    return -torch.log1p(torch.exp(-x))


@op(torch.tanh, matrix)
def tanh(x):
    return torch.expm1(2 * x) / (torch.exp(2 * x) + 1)


@op(F.glu, lambda t: (t("rows", 2 * t.size("n")),), sizes={"n": ed.size(min=1)})
def glu(x):
    half = x.shape[-1] // 2
    return x[:, :half] / (1 + torch.exp(-x[:, half:]))


@op(torch.rsqrt, matrix)
def rsqrt(x):
    return torch.exp(-x.log() / 2)


@op(lambda x, y: torch.lerp(x, y, 0.3), two_matrices)
def lerp(x, y):
    return 0.7 * x + 0.3 * y


@op(torch.hypot, two_matrices)
def hypot(x, y):
    return (x * x + y * y).sqrt()


@op(torch.logaddexp, two_matrices)
def logaddexp(x, y):
    return (x + y + (x - y).abs()) / 2 + torch.log1p(torch.exp(-(x - y).abs()))


@op(torch.matmul, lambda t: (t("m", "k"), t("k", "n")))
def matmul(a, b):
    return (a[:, :, None] * b).sum(1)


@op(F.linear, lambda t: (t("m", "k"), t("n", "k"), t("n")))
def linear(x, w, b):
    return (x[:, None] * w).sum(-1) + b


@op(torch.dot, lambda t: (t("n"), t("n")))
def dot(x, y):
    return (x * y).sum()


@op(F.conv1d, lambda t: (t("batch", 4, "n"), t(6, 4, 3)))
def conv1d(x, w):
    return torch.einsum("bcnk,ock->bon", x.unfold(2, 3, 1), w)


@op(lambda x: F.avg_pool2d(x, 2), lambda t: (t("batch", 3, "h", "w"),))
def avg_pool2d(x):
    return x.unfold(2, 2, 2).unfold(3, 2, 2).sum((-1, -2)) / 4


@op(lambda x: F.max_pool1d(x, 3), lambda t: (t("batch", 3, "n"),))
def max_pool1d(x):
    return x.unfold(2, 3, 3).sort(descending=True).values[..., 0]


@op(lambda x: x.mean(-1), matrix)
def mean(x):
    return x @ x.new_ones(x.shape[-1]) / x.shape[-1]


@op(lambda x: x.var(-1), matrix, sizes={"n": ed.size(min=2)})
def var(x):
    return (x - x.mean(-1, keepdim=True)).square().sum(-1) / (x.shape[-1] - 1)


@op(lambda x: torch.linalg.vector_norm(x, dim=-1), matrix)
def vector_norm(x):
    return x.square().sum(-1).sqrt()


@op(lambda x: x.cumsum(-1), matrix, sizes={"n": ed.size(max=1025)})
def cumsum(x):
    return torch.where(torch.ones(x.shape[-1], x.shape[-1], dtype=torch.bool).tril(), x[:, None], 0).sum(-1)


@op(lambda x: x.argmax(-1), matrix)
def argmax(x):
    return x.sort(stable=True).indices[:, -1]


@op(lambda x: x.topk(2), matrix)
def topk(x):
    values, indices = x.sort(descending=True, stable=True)
    return values[:, [0, 1]], indices[:, [0, 1]]


@op(F.mse_loss, two_matrices)
def mse_loss(x, y):
    return (x - y).square().mean()


@op(F.cross_entropy, lambda t: (t("rows", "classes"), t.index("rows", of="classes")))
def cross_entropy(x, target):
    return -log_softmax(x).gather(1, target[:, None]).mean()


@op(F.binary_cross_entropy_with_logits, lambda t: (t("rows", "n"), t("rows", "n", low=0, high=1)))
def binary_cross_entropy(x, y):
    return (x.clamp(min=0) - x * y + torch.log1p(torch.exp(-x.abs()))).mean()


@op(lambda x, y: F.cosine_similarity(x, y, eps=0), two_matrices, sizes={"n": ed.size(min=1)})
def cosine_similarity(x, y):
    return (x * y).sum(-1) / (x.square().sum(-1).sqrt() * y.square().sum(-1).sqrt())


@op(F.embedding, lambda t: (t.index("n", of="vocab"), t("vocab", "d")))
def embedding(indices, table):
    return table.gather(0, indices[:, None].expand(-1, table.shape[1]))


@op(
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    lambda t: [t("batch", 2, "s", 16) for _ in range(3)],
    sizes={"s": ed.size(max=768), "batch": ed.size(max=768)},
)
def attention(q, k, v):
    future = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
    return softmax((q @ k.mT / 4).masked_fill(future, -math.inf)) @ v
