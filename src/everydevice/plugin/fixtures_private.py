"""The private parts of pytest's fixtures that the matrix needs."""

from collections.abc import Iterable
from typing import Any

import pytest


def shared_fixtures_taking(metafunc: pytest.Metafunc, argument: str) -> list[pytest.FixtureDef[Any]]:
    """The test's fixtures that take `argument` and outlive one case."""
    chains = (chain for name, chain in metafunc._arg2fixturedefs.items() if name != argument)
    return [f for chain in chains for f in chain if f.scope != "function" and argument in f.argnames]


def group_by(item: pytest.Function, argument: str, group: int) -> None:
    """pytest orders cases by this index, to build shared fixtures less often."""
    item.callspec.indices[argument] = group


def supply(item: pytest.Function, arguments: Iterable[str]) -> None:
    """Hand parameters straight to the test, which spares pytest a fixture for each."""
    params = item.callspec.params
    for name in arguments:
        item.funcargs[name] = params[name]


def may_clean_up(item: pytest.Function) -> bool:
    """Whether any code of the user's is yet to run for this case alone."""
    fixtures = (chain[-1] for chain in item._fixtureinfo.name2fixturedefs.values())
    return "request" in item._fixtureinfo.argnames or any(
        f.scope == "function" and getattr(f.func, "__name__", "") != "get_direct_param_fixture_func"
        for f in fixtures
    )
