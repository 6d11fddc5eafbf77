"""`python -m benchmarks.calibrate [SEEDS [OP...]]`: how often the numerical rule misjudges torch's own ops.

Each op is judged against an independently written formula, forward and backward. Then, on one seed, each is
spoilt in three ways, and the rule must notice.
"""

import sys
import warnings
from collections import Counter
from pathlib import Path

import torch

import everydevice as ed

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from suite_support import reports
from torch_formulas import OPS

DTYPES = ("float32", "float16", "bfloat16")
BUDGET = 0.3  # seconds a call; at the default, attention alone takes longer than the other ops together


def scaled(y):
    return y * (1 + (1e-4 if y.dtype is torch.float32 else 8 * torch.finfo(y.dtype).eps))


def last_element_lost(y):
    return torch.cat([y.flatten()[:-1], y.flatten()[-1:] * 0]).view(y.shape)


def gradient_scaled(y):
    return y.detach() + (y - y.detach()) * (1.001 if y.dtype is torch.float32 else 1.125)


FAULTS = {scaled: "reference", last_element_lost: "reference", gradient_scaled: "gradient"}


def run(kernel, name, seed, checks, budget=BUDGET):
    _, formula, inputs, keywords = OPS[name]
    suite = ed.op_suite(kernel, inputs, reference=formula, dtypes=DTYPES, budget=budget, **keywords)
    return reports(suite, seed=seed, checks=checks)


def right_ops(names, seeds):
    judged, flagged = Counter(), Counter()
    for name in names:
        for seed in range(seeds):
            for (check, dtype), report in run(OPS[name][0], name, seed, ["reference", "gradient"]).items():
                judged[check, dtype] += report.judged
                for finding in {finding.sample.name: finding for finding in report.findings}.values():
                    flagged[name, check, dtype, finding.subject, finding.failure.sample] += 1
        for key in [key for key in flagged if key[0] == name]:
            print("flagged:", *key, flagged[key], flush=True)
    clean = [name for name in names if not any(key[0] == name for key in flagged)]
    print(f"{len(clean)} of {len(names)} ops pass on all {seeds} seeds; samples judged: {dict(judged)}")


def spoilt_ops(names):
    for fault, check in FAULTS.items():
        missed = []
        for name in names:
            kernel = OPS[name][0]
            found = run(
                lambda *args, kernel=kernel, fault=fault: fault(kernel(*args)), name, 0, [check], 1e-3
            )  # short sizes only
            missed += [f"{name} {dtype}" for (_, dtype), report in found.items() if not report.findings]
        print(
            f"{fault.__name__}: {len(missed)} of {len(names) * len(DTYPES)} cases missed",
            *missed,
            sep="; ",
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    chosen = sys.argv[2:] or list(OPS)
    right_ops(chosen, int(sys.argv[1]) if sys.argv[1:] else 20)
    spoilt_ops([name for name in chosen if name not in ("argmax", "topk")])
