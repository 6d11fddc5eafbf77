"""The `--ed-` options. Every pytest run imports this table, so it imports nothing."""

LEDGER_NAME = "known-failures.toml"

# Name (also the key under [tool.everydevice]): argparse action, placeholder, help.
OPTIONS = {
    "device": ("append", "NAMES", "devices or groups to test, comma-separated or repeated"),
    "dtype": ("append", "NAMES", "dtypes or groups to test, comma-separated or repeated"),
    "check": ("append", "NAMES", "suite checks to run, comma-separated or repeated"),
    "sample": ("store", "NAME", "run only this sample of a suite, as a failure names it"),
    "setup": ("append", "MODULE[:FUNCTION]", "load an out-of-tree backend first"),
    "mode": ("store", "NAME", "run suites' subjects eager (default) or under this torch.compile backend"),
    "seed": ("store", "N", "combined with each case's id to seed it (default 0)"),
    "workers": ("store", "N|auto", "run under the supervisor, in this many worker processes"),
    "start": ("store", "auto|fork|spawn", "how workers start (default: fork where that is safe)"),
    "timeout": ("store", "SECONDS", "under the supervisor, end a test that runs for longer"),
    "retries": ("store", "N", "under the supervisor, retry an unexpected failure N times (default 1)"),
    "repeat": ("store", "N", "run each case N times"),
    "shard": ("store", "I/N", "run this machine's part of the tests, from 1"),
    "durations": ("append", "FILE", "earlier results whose times balance the shards"),
    "results": ("store", "FILE", "write a results file"),
    "job": ("store", "NAME", "the CI job named in the results file"),
    "commit": ("store", "SHA", "the commit named in the results file (default: git's HEAD)"),
    "ledger": ("store", "FILE", f"known failures (default: {LEDGER_NAME} in the root)"),
    "run-skipped": ("store_true", "", "try the ledger's skips, under the supervisor"),
    "accept-trees": ("store_true", "", "write op-tree snapshots"),
}
