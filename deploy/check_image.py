"""Build the Dockerfile with buildah and get an inference from the image. Needs no Docker engine and no registry.

Run as root on Debian or Ubuntu, with buildah and debootstrap installed: `make image`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from foxfire_client import Client
from foxfire_server.demo import MODEL, load_digits

ROOT = Path(__file__).resolve().parent.parent
BASE_FILES = ROOT / "build/debian"
SUITE, PYTHON_VERSION = "bookworm", "3.11"
MAX_MEGABYTES = 800


def output(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def require(condition: object, claim: str) -> None:
    print(f"{'ok' if condition else 'FAILED'}: {claim}")
    if not condition:
        sys.exit(1)


def make_base(buildah: list[str]) -> None:
    if not (BASE_FILES / "usr/bin/python3").exists():
        BASE_FILES.mkdir(parents=True, exist_ok=True)
        output("debootstrap", "--variant=minbase", "--include=python3,python3-venv", SUITE, BASE_FILES)
        output("chroot", BASE_FILES, "apt-get", "clean")
    container = output(*buildah, "from", "scratch")
    output(*buildah, "add", "--quiet", container, BASE_FILES, "/")
    output(*buildah, "config", "--env", "PATH=/usr/sbin:/usr/bin", container)
    output(*buildah, "commit", "--quiet", "--rm", container, "base")


def build(buildah: list[str], work: Path) -> None:
    wheels, settings = work / "wheels", work / "pip.conf"
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", "--dest", wheels]
    output(*download, "--python-version", PYTHON_VERSION, ROOT, "hatchling")
    settings.write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    mounts = [f"--volume={wheels}:/wheels:ro", f"--volume={settings}:/etc/pip.conf:ro"]
    # Only Docker's format keeps the health check.
    output(*buildah, "bud", "--format=docker", "--pull-never", "--build-arg=BASE=base", *mounts, "--tag=foxfire", ROOT)


def check(buildah: list[str], work: Path) -> None:
    config = json.loads(output(*buildah, "inspect", "--type=image", "foxfire"))["Docker"]["config"]
    container = output(*buildah, "from", "--pull-never", "foxfire")
    files = Path(output(*buildah, "mount", container))
    megabytes = int(output("du", "--summarize", "--bytes", files).split()[0]) / 1e6
    require(megabytes < MAX_MEGABYTES, f"the image holds {megabytes:.0f} MB, under {MAX_MEGABYTES}")
    require(not [path for name in ("cc", "gcc*", "clang*") for path in files.glob(f"usr/bin/{name}")], "no compiler")

    cache = work / "cache"
    cache.mkdir()
    cache.chmod(0o1777)
    # Given a folder for each of two declared volumes, buildah 1.28 mounts only one of them.
    output(*buildah, "copy", container, MODEL, "/models/")
    run = [*buildah, "run", f"--volume={cache}:/cache"]
    require(output(*run, container, "id", "-u") != "0", "the user is not root")

    # The container shares this machine's network, so it keeps to free ports on loopback.
    loopback = ["--env=FOXFIRE_HOST=127.0.0.1", "--env=FOXFIRE_GRPC_PORT=0", "--env=FOXFIRE_HTTP_PORT=0"]
    serve = [*run, *loopback, container, *config["Entrypoint"], *config["Cmd"], "--json"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        try:
            addresses = json.loads(server.stdout.readline())
            images, labels = load_digits("held_out")
            with Client(addresses["grpc"]) as client:
                answers = client.model(MODEL.stem).run({"image": images}, timeout=60)["logits"].argmax(axis=1)
            accuracy = (answers == labels).mean()
            require(accuracy > 0.95, f"it reads {accuracy:.1%} of the digits over gRPC")
            port = addresses["http"].rpartition(":")[2]
            probe = [*run, f"--env=FOXFIRE_HTTP_PORT={port}", container, *config["Healthcheck"]["Test"][1:]]
            require(subprocess.run(probe).returncode == 0, "the health check passes")
        finally:
            server.terminate()
    require(subprocess.run(probe, capture_output=True).returncode != 0, "the health check fails once it has stopped")
    require(any(path.is_file() for path in cache.rglob("*")), "compiled code is kept in the cache volume")
    written = output("find", files, "-user", config["User"].partition(":")[0])
    require(not written, "nothing else is written, so the root file system may be read-only")


def main() -> None:
    os.environ["BUILDAH_ISOLATION"] = "chroot"
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        work.chmod(0o755)
        buildah = ["buildah", "--storage-driver=vfs", f"--root={work / 'storage'}", f"--runroot={work / 'state'}"]
        make_base(buildah)
        build(buildah, work)
        check(buildah, work)


if __name__ == "__main__":
    main()
