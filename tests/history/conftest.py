import pytest
from trunk_support import Trunk


@pytest.fixture
def trunk(tmp_path, monkeypatch):
    monkeypatch.delenv("GITHUB_BASE_REF", raising=False)
    return Trunk(tmp_path / "a project")
