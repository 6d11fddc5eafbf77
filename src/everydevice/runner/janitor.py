"""A script that outlives a killed supervisor just long enough to end its children and remove their files.

Its standard input is a pipe that only the supervisor holds. It imports nothing but the standard library.
"""

import os
import sys

if __name__ == "__main__":
    sys.stdin.buffer.read()

    import shutil
    import signal
    from contextlib import suppress
    from pathlib import Path

    for state in Path(sys.argv[1]).glob("*.state"):  # a black box, which starts with a process id
        with suppress(OSError):
            if pid := int.from_bytes(state.read_bytes()[:8], "little"):
                if sys.platform == "win32":
                    os.kill(pid, signal.SIGTERM)
                else:
                    os.killpg(pid, signal.SIGKILL)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
