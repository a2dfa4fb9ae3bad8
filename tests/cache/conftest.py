import onnx
import pytest

from foxfire.cache.entries import FOLDER


@pytest.fixture
def entries(tmp_path, cache_folder, monkeypatch):
    """An empty folder of models' entries. The kernels' stay the run's, so that none is compiled twice."""
    monkeypatch.setattr(FOLDER, "_kind", f"models-of-{tmp_path.name}")
    return FOLDER.path()


@pytest.fixture
def save(tmp_path, entries):
    def save(model, name="model.onnx", **options):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        onnx.save(copy, tmp_path / name, **options)
        return tmp_path / name

    return save
