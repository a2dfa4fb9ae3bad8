"""Serve models from two replicas on a Ray cluster that keeps to loopback: python ray_cluster.py PATH [PORT]."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def keep_replica_on_loopback() -> None:
    """Each replica of Ray Serve 2.61 opens a gRPC port of its own on every address, and no option changes that."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", "127.0.0.1"))


@contextmanager
def local_cluster(models: str, port: int) -> Iterator[None]:
    """Call this before importing Ray, which reads its variables on import."""
    with tempfile.TemporaryDirectory() as folder:
        # Without a cluster file in its home folder, Ray asks the clouds' metadata addresses where it runs, even when
        # usage statistics are off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=folder,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On Linux too: or 127.0.0.1 is swapped for an outward address.
        )
        import ray
        from ray import serve

        from foxfire_server.ray_serve import app

        ray.init(
            "local",
            num_cpus=2,
            include_dashboard=False,
            object_store_memory=100 << 20,
            runtime_env={"worker_process_setup_hook": keep_replica_on_loopback},
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            serve.run(app({"models": os.path.abspath(models), "replicas": 2}))
            yield
        finally:
            ray.shutdown()


if __name__ == "__main__":
    port = int(sys.argv[2]) if len(sys.argv) > 2 else 8000
    with local_cluster(sys.argv[1], port):
        input(f"Ready: REST on 127.0.0.1:{port}. Press Enter to stop.\n")
