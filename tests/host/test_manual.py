import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_example_of_devices_runs_on_cpu(capsys):
    runpy.run_path(str(ROOT / "examples/devices.py"))
    assert "cpu1 and cpu2: product1, softmax" in capsys.readouterr().out
