"""Generate the Python stubs of every .proto file in this folder, or with --check verify that they are current.

Generated code refuses a protobuf or grpcio older than its generator. So the generator is pinned to the oldest versions
that Foxfire supports, and runs in a virtual environment of its own, kept in the user's cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

GRPCIO_TOOLS = "1.76.0"  # Bundles protoc for protobuf 6.31.1. Both are the floors in pyproject.toml.
ROOT = Path(__file__).resolve().parent
STUB_ENDINGS = ("_pb2.py", "_pb2.pyi", "_pb2_grpc.py", ".binpb")
# Stubs for the package `inference` would clash with tritonclient's in one process, so it becomes a descriptor set.
OPEN_INFERENCE = Path("foxfire_proto/open_inference.proto")


def generator_python() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "foxfire" / f"grpcio-tools-{GRPCIO_TOOLS}-{sys.implementation.cache_tag}"
    python, ready = folder / "bin" / "python", folder / "ready"
    if not (ready.exists() and python.exists()):
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", f"grpcio-tools=={GRPCIO_TOOLS}"], check=True)
        ready.touch()
    return python


def stubs_in(folder: Path) -> dict[Path, bytes]:
    paths = (path for path in folder.rglob("*") if path.name.endswith(STUB_ENDINGS))
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def protoc(*arguments: str | Path) -> None:
    subprocess.run([generator_python(), "-m", "grpc_tools.protoc", "-I.", *arguments], cwd=ROOT, check=True)


def generate() -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / OPEN_INFERENCE.parent).mkdir()
        for path in sorted(ROOT.rglob("*.proto")):
            source = path.relative_to(ROOT)
            if source == OPEN_INFERENCE:
                protoc("--include_imports", f"--descriptor_set_out={folder / source.with_suffix('.binpb')}", source)
            elif b"package inference;" not in path.read_bytes():
                protoc(*(f"--{kind}_out={folder}" for kind in ("python", "pyi", "grpc_python")), source)
        return stubs_in(folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing, and exit with 1 if a stub is stale")
    check = parser.parse_args().check
    wanted, present = generate(), stubs_in(ROOT)
    stale = sorted(path for path in wanted.keys() | present.keys() if wanted.get(path) != present.get(path))
    for path in stale:
        if check:
            print(f"proto/{path} is stale: run python proto/generate.py", file=sys.stderr)
        elif path in wanted:
            (ROOT / path).write_bytes(wanted[path])
        else:
            (ROOT / path).unlink()
    return int(check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
