"""Node ids, and the device, dtype and check that they hold."""

from typing import NamedTuple


class CaseKey(NamedTuple):
    id: str
    device: str | None = None
    dtype: str | None = None
    check: str | None = None


def bare_id(node_id: str, device: str | None, dtype: str | None, check: str | None) -> str:
    """`test_op[layout-cpu-float32-3]` gives `test_op[3]`."""
    path, separator, name = node_id.partition("::")
    function, bracket, parameters = name.partition("[")
    own = "-".join(filter(None, (check, device, dtype)))
    if not bracket or not own:
        return node_id
    rest = f"-{parameters[:-1]}-".replace(f"-{own}-", "-", 1)[1:-1]
    return f"{path}{separator}{function}" + (f"[{rest}]" if rest else "")
