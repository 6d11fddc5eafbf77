"""Starting and ending processes so that none is left behind."""

import atexit
import os
import random
import signal
import sys
import warnings
from contextlib import suppress
from typing import NoReturn

RUN_VARIABLE = "EVERYDEVICE_RUN"
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)

exit_now = os._exit  # the real one: workers wrap it, and tests may patch it


def fork() -> int:
    """Like `os.fork`, but the child keeps the state of `random` and has no output or exit work pending."""
    _flush()
    state = random.getstate()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # threads were checked
        pid = os.fork()
    if pid == 0:
        random.setstate(state)
        atexit._clear()
    return pid


def detach() -> None:
    """Lead a process group, which Ctrl-C does not reach and the supervisor can end whole."""
    if hasattr(os, "setsid"):
        with suppress(PermissionError):  # it leads one already
            os.setsid()
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def leave(status: int = 0) -> NoReturn:
    """Run exit handlers, but do not wait for threads or for torch to unload."""
    try:
        atexit._run_exitfuncs()
        _flush()
    finally:
        exit_now(status)


def kill_group(pid: int) -> None:
    with suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL)


def kill_strays(run: str) -> None:
    """End the processes that this run's tests started in groups of their own, and could not end."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(RUN_VARIABLE) == run:
                process.kill()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
