import re
from pathlib import Path


def test_the_code_of_the_onnxifi_page_runs(server, local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/onnxifi.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)).replace("localhost:8001", server.grpc), {})
    assert (tmp_path / "trace.json").exists()
