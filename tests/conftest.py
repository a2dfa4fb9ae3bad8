import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported.

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """One code cache for the whole run and the servers that it starts, apart from the user's own."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOXFIRE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session", params=["interpreter", "cpu"])
def backend(request):
    return request.param
