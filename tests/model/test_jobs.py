import pytest

from everydevice.errors import UsageError
from everydevice.model.jobs import Job, read_jobs


def test_a_job_keeps_its_own_keys():
    table = {"labels": "ciflow/gpu", "shards": 2, "unstable": True, "runs-on": "gpu"}
    job = Job(name="a", labels=("ciflow/gpu",), unstable=True, shards=2, keys={"runs-on": "gpu"})
    assert read_jobs({"a": table, "b": {}}) == {"a": job, "b": Job(name="b")}


@pytest.mark.parametrize(
    "table", [{"unstable": "false"}, {"shards": 0}, {"label": ["x"]}, {"Unstable": True}, {"job": "b"}]
)
def test_a_bad_job_is_named(table):
    with pytest.raises(UsageError, match=r"\[tool.everydevice.jobs.a\]"):
        read_jobs({"a": table})
