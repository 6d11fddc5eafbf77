"""The private parts of pytest's fixtures that the matrix needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

import pytest
from _pytest.scope import Scope


def shared_fixtures_taking(metafunc: pytest.Metafunc, argument: str) -> list[pytest.FixtureDef[Any]]:
    """The test's fixtures that take `argument` and outlive one case."""
    chains = (chain for name, chain in metafunc._arg2fixturedefs.items() if name != argument)
    return [f for chain in chains for f in chain if f.scope != "function" and argument in f.argnames]


def group(item: pytest.Function, arguments: Iterable[str], groups: Mapping[str, int]) -> None:
    """Have pytest run the cases of a group together, whatever their other `arguments`."""
    item.callspec.indices.update(groups)
    scopes = cast(dict[str, Scope], item.callspec._arg2scope)
    scopes.update({name: Scope.Function for name in arguments if name not in groups})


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
