"""`python -m benchmarks [NAME...]` times each feature beside its peer."""

import sys
import tempfile
from importlib import import_module
from pathlib import Path

available = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
for name in sys.argv[1:] or available:
    if name not in available:
        sys.exit(f"unknown benchmark {name!r}; there are {', '.join(available)}")
    print(f"# {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for figure in import_module(f"benchmarks.bench_{name}").figures(Path(folder)):
            print(figure, flush=True)
