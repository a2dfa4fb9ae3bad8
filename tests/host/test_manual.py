import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_code_of_the_python_page_runs_on_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert (tmp_path / "trace.json").exists()


def test_the_example_of_devices_runs_on_cpu(capsys):
    runpy.run_path(str(ROOT / "examples/devices.py"))
    assert "cpu1 and cpu2: product1, softmax" in capsys.readouterr().out
