"""These tests run through scripts/test ray, which gives them their environment."""

import contextlib
import os
import pathlib
import secrets
import subprocess
import tempfile

import pytest
import ray

from harness import HOST, PATIENCE, fresh_port, wait_for


@pytest.fixture(scope="session")
def start_cluster():
    """Gives a context in which this process is the driver of a new cluster, started by `ray start`."""

    @contextlib.contextmanager
    def start_cluster(*prefix):
        port = fresh_port()
        # The paths of Ray's sockets would be too long in a folder of pytest's.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            # Without this file in its home, Ray asks each cloud's metadata service where it runs.
            pathlib.Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
            command = [*prefix, "ray", "start", "--head", "--block", "--num-cpus=0", f"--temp-dir={folder}"]
            command += [f"--node-ip-address={HOST}", f"--port={port}", f"--object-store-memory={80 << 20}"]
            command += ["--include-dashboard=false", "--disable-usage-stats"]
            # The kernel's choice, as Ray's own range has those of `fresh_port`.
            command += ["--min-worker-port=0", "--max-worker-port=0"]
            # Ray reports once that statistics are off. Nothing listens there.
            own = {"HOME": folder, "RAY_USAGE_STATS_REPORT_URL": f"http://{HOST}:{fresh_port()}/"}
            head = subprocess.Popen(command, env=_without_towline_run() | own)
            try:
                started = pathlib.Path(folder, "ray_current_cluster")
                wait_for(lambda: started.exists() or head.poll() is not None, "Ray to start")
                assert head.poll() is None, "Ray has ended"
                with ray.init(f"{HOST}:{port}"):
                    yield
            finally:
                head.terminate()
                head.wait(PATIENCE)
                # The driver would go on watching this cluster's transfers in the next.
                ray._private.worker.global_worker._rdt_manager = None

    # `ray start` needs a token, and the driver keeps the first that it sees.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        yield start_cluster


def _without_towline_run():
    environment = dict(os.environ)
    del environment["TOWLINE_REPLACE"]
    # `towline run` has put its folder first.
    environment["PYTHONPATH"] = environment["PYTHONPATH"].partition(os.pathsep)[2]
    return environment
