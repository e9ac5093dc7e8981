"""A real Ray cluster on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http

from tests.serving.running import Server, running_server, wait_until
from tests.test_docs import blocks, page_named

pytestmark = pytest.mark.slow

# On a busy machine Ray would take its own slow processes for dead.
PATIENCE = {
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "300",
}

# Prints the cluster's address, then the running replicas' process ids for each line that it reads.
HEAD = """
import sys, ray
from ray import serve
context = ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False,
                   object_store_memory=100 << 20, _temp_dir=sys.argv[1])
print(context.address_info["gcs_address"], flush=True)
for _ in sys.stdin:
    details = serve.context._get_global_client().get_serve_details()
    replicas = details["applications"]["clinfer"]["deployments"]["replica"]["replicas"]
    print(*[replica["pid"] for replica in replicas if replica["state"] == "RUNNING"], flush=True)
ray.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray.serve")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short: Ray's sockets lie in it
        # Without this file Ray asks cloud metadata addresses where it runs, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            **os.environ,
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            **PATIENCE,
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", HEAD, home], env=environment, **pipes) as head:

            def replica_pids():
                print(file=head.stdin, flush=True)
                return {int(pid) for pid in head.stdout.readline().split()}

            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment, replica_pids


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_free(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_replicas_on_ray_survive_the_loss_of_one_under_load(cluster, models):
    address, environment, replica_pids = cluster
    arguments = (models["affine"], "--ray", address, "--replicas", 2)
    port = free_port()
    with running_server(*arguments, port=port, environment=environment) as server:
        (node,) = server.status["nodes"]
        assert len(node["devices"]) == 1
        x = np.arange(8, dtype=np.float32).reshape(2, 4)
        with tritonclient.http.InferenceServerClient(server.http) as client:
            inputs = [tritonclient.http.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
            np.testing.assert_array_equal(client.infer("affine", inputs).as_numpy("y"), 2 * x + 1)
        assert server.infer("affine", x[:, :3])[0] == 400

        stop, statuses = threading.Event(), []

        def load(client_number):
            for _ in range(5000):
                status, body = server.infer("affine", x + client_number)
                assert status != 200 or body["outputs"][1]["data"] == (-x - client_number).ravel().tolist()
                statuses.append(status)
                if stop.wait(0.05):
                    return

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(load, number) for number in range(4)]
            try:
                wait_until(lambda: len(statuses) > 40)
                victim, _ = replica_pids()
                os.kill(victim, signal.SIGKILL)
                wait_until(lambda: len(replica_pids() - {victim}) == 2, seconds=300)
                replaced_at = len(statuses)
                wait_until(lambda: len(statuses) > replaced_at + 40)
            finally:
                stop.set()
            for client in clients:
                client.result()
    failed = [status for status in statuses if status != 200]
    assert len(failed) <= len(clients) and all(status >= 500 for status in failed)  # those it held
    assert set(statuses[replaced_at:]) == {200}
    assert server.process.returncode == 0
    wait_until(lambda: is_free(port))


def test_the_manuals_own_application_answers(cluster, models):
    address, environment, _ = cluster
    port = free_port()
    script = re.sub(r"hf://[^\"]+", str(models["affine"]), blocks(page_named("serving"), "python")[-1])
    script = script.replace("replicas=4", "replicas=1").replace(
        "ray.serve.run", f"ray.serve.start(http_options={{'port': {port}}})\nray.serve.run"
    )
    script += "print('deployed', flush=True)\ninput()\nray.serve.shutdown()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**environment, "RAY_ADDRESS": address, "CLINFER_DEVICE": "cpu"}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, **pipes) as process:
        try:
            assert "deployed\n" in process.stdout
            server = Server(process, {"http": f"127.0.0.1:{port}", "grpc": None})
            assert server.infer("affine", np.ones((1, 4), np.float32))[1]["outputs"][0]["data"] == [3] * 4
        finally:
            process.communicate("\n", timeout=120)


@pytest.mark.parametrize(
    ("model", "option", "cause"),
    [
        ("affine.onnx", "--device=absent", "No working device matches"),
        ("absent.onnx", "--device=cpu", "It has no file"),
        ("affine.onnx", "--replicas=5", "hold 4 replicas"),
        ("affine.onnx", "--shape=z=1x4", "'z'"),
    ],
)
def test_replicas_that_cannot_start_say_why(cluster, models, model, option, cause):
    address, environment, _ = cluster
    command = [sys.executable, "-m", "clinfer", "serve", models["affine"].with_name(model), option]
    command += [f"--ray={address}", f"--port={free_port()}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert cause in done.stderr.splitlines()[-1]
