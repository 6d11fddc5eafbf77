import pytest

from everydevice.errors import UsageError
from everydevice.model.files import read_json


def test_json_may_have_a_byte_order_mark_and_another_encoding_is_named(tmp_path):
    path = tmp_path / "plan.json"
    path.write_text('["größe"]\r\n', encoding="utf-8-sig")
    assert read_json(path, list[str], "a plan") == ["größe"]
    path.write_text('["größe"]\r\n', encoding="utf-16")
    with pytest.raises(UsageError, match=r"plan\.json, line 1: not UTF-8 text.*PowerShell"):
        read_json(path, list[str], "a plan")
