import json

import torch
from fake_backends import GPU, NPU


def test_it_lists_every_device_and_why_one_is_missing(project):
    done = project.cli("devices")
    rows = {line.split()[0]: line for line in done.stdout.splitlines()[1:]}
    assert done.returncode == 0
    assert list(rows) == ["cpu", "meta", "cuda", "rocm", "mps", "xpu", "lazy", "sim"]
    assert "available" in rows["cpu"] and "holds no values" in rows["meta"]
    assert "on request" in rows["sim"] and "--ed-device sim" in rows["sim"]
    other_vendor = rows["cuda" if torch.version.hip else "rocm"]
    assert "missing" in other_vendor and "build of torch" in other_vendor


def test_json_with_the_projects_setups_from_a_subfolder(project):
    project.write("acme.py", NPU)
    project.write("gpu.py", GPU)
    project.write("pyproject.toml", '[tool.everydevice]\nsetup = ["gpu", "acme:load"]\n')
    (project.root / "sub").mkdir()
    done = project.cli("devices", "--format=json", cwd="sub", env={"FAKE_GPUS": "0"})
    rows = {row.pop("name"): row for row in json.loads(done.stdout)["devices"]}
    assert rows["npu"] == {"status": "available", "hardware": "Acme N1", "reason": None}
    assert rows["cuda"] == {"status": "missing", "hardware": None, "reason": "no driver or no visible device"}
    assert (rows["sim"]["status"], rows["sim"]["reason"]) == (
        "missing",
        "'npu' holds the one PrivateUse1 slot",
    )


def test_a_bad_setup_is_bad_usage(project):
    done = project.cli("devices", "--setup=nowhere")
    assert done.returncode == 2
    assert "No module named 'nowhere'" in done.stderr
