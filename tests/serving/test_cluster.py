"""A real Ray cluster of two nodes, in a network that has only loopback."""

import functools
import json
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
import openai
import pytest
import tritonclient.http

from tests.generation.models import (
    byte_tokenizer,
    chat_prompt,
    greedy_without_a_cache,
    save_chat_model,
    save_encoder,
)
from tests.serving.running import Server, json_request, running_server, wait_until
from tests.test_docs import blocks, page_named

X = np.arange(8, dtype=np.float32).reshape(2, 4)

# On a busy machine Ray would take its own slow processes for dead.
PATIENCE = {
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "300",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "300",
}

# Prints the cluster's address, then the running replicas for each line that it reads.
HEAD = """
import json, sys, ray
from ray import serve
from ray.cluster_utils import Cluster
cluster = Cluster()
cluster.add_node(num_cpus=1, include_dashboard=False)
cluster.add_node(num_cpus=1)
ray.init(cluster.address, log_to_driver=False)
print(cluster.address, flush=True)
for _ in sys.stdin:
    details = serve.context._connect().get_serve_details()
    deployments = details["applications"].get("clinfer", {}).get("deployments", {}).values()
    running = [one for each in deployments for one in each["replicas"] if one["state"] == "RUNNING"]
    print(json.dumps([(replica["pid"], replica["node_id"]) for replica in running]), flush=True)
ray.shutdown()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    if not os.environ.get("CLINFER_TEST_RAY"):
        pytest.skip("`make test-ray` runs it, in a network of its own")
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    assert [link["ifname"] for link in links if link] == ["lo"], "Ray must reach no network"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short: Ray's sockets lie in it
        # Without this file Ray asks cloud metadata addresses where it runs, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            **os.environ,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            **PATIENCE,
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", HEAD], env=environment, **pipes) as head:

            def replicas():
                """The node of each, by its process id."""
                print(file=head.stdin, flush=True)
                return dict(json.loads(head.stdout.readline()))

            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment, replicas


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_free(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.fixture(scope="class")
def server(cluster, models):
    address, environment, _ = cluster
    port = free_port()
    with running_server(models["affine"], "--ray", address, port=port, environment=environment) as server:
        yield server
    assert server.process.returncode == 0
    wait_until(lambda: is_free(port))


class TestOneDeployment:
    """They share a server, since Ray is slow to start one."""

    def test_each_node_gets_a_replica(self, cluster, server):
        nodes = server.status["nodes"]
        assert [len(node["devices"]) for node in nodes] == [1, 1]
        assert sorted(cluster[2]().values()) == sorted(node["id"] for node in nodes)

    def test_binary_tensors_and_long_json_are_answered(self, server):
        with tritonclient.http.InferenceServerClient(server.http) as client:
            inputs = [tritonclient.http.InferInput("x", X.shape, "FP32").set_data_from_numpy(X)]
            np.testing.assert_array_equal(client.infer("affine", inputs).as_numpy("y"), 2 * X + 1)
        assert server.infer("affine", X[:, :3])[0] == 400
        long = np.arange(400_000, dtype=np.float32).reshape(-1, 4)
        assert server.infer("affine", long)[1]["outputs"][1]["data"] == (-long).ravel().tolist()

    def test_a_request_that_offers_http2_is_told_what_to_do(self, server):
        command = [
            "curl",
            "--noproxy",
            "*",
            "--silent",
            "--http2",
            "--data",
            json.dumps(json_request("x", X)),
        ]
        url = f"{server.status['http']}/v2/models/affine/infer"
        answer = json.loads(subprocess.check_output([*command, url], timeout=120))
        assert "curl --http1.1" in answer["error"]

    @pytest.mark.slow
    def test_a_server_of_other_models_comes_and_goes_beside_it(self, cluster, server, models):
        address, environment, replicas = cluster
        before, port = replicas(), server.http.partition(":")[2]
        arguments = (models["lookup"], "--ray", address, "--replicas", 1)
        with running_server(*arguments, port=port, environment=environment) as second:
            assert second.http == f"{server.http}/clinfer-2"
            assert second.infer("lookup", [[2]])[1]["outputs"][0]["data"] == [12]
            assert server.infer("affine", X)[0] == 200
        assert second.process.returncode == 0
        assert second.infer("lookup", [[2]])[0] == 404
        assert server.infer("affine", X)[0] == 200 and replicas() == before

    def test_it_survives_the_loss_of_a_replica_under_load(self, cluster, server):
        stop, statuses, replicas = threading.Event(), [], cluster[2]

        def load(client_number):
            for _ in range(5000):
                status, body = server.infer("affine", X + client_number)
                assert status != 200 or body["outputs"][1]["data"] == (-X - client_number).ravel().tolist()
                statuses.append(status)
                if stop.wait(0.1):
                    return

        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(load, number) for number in range(4)]
            try:
                wait_until(lambda: len(statuses) > 20)
                victim, _ = replicas()
                os.kill(victim, signal.SIGKILL)
                wait_until(lambda: len(replicas().keys() - {victim}) == 2, seconds=300)
                replaced_at = len(statuses)
                wait_until(lambda: len(statuses) > replaced_at + 20)
            finally:
                stop.set()
            for client in clients:
                client.result()
        failed = [status for status in statuses if status != 200]
        assert len(failed) <= len(clients) and all(status >= 500 for status in failed)  # those it held
        assert set(statuses[replaced_at:]) == {200}


@pytest.mark.slow
def test_chats_stream_and_stop_with_their_clients(cluster, tmp_path):
    address, environment, _ = cluster
    context, messages = 50_000, [{"role": "user", "content": "Which river is the longest?"}]
    save_encoder(tmp_path / "encoder", {"pooling_mode": "mean"})
    arguments = (
        save_chat_model(tmp_path / "chat", context),
        tmp_path / "encoder",
        "--ray",
        address,
        "--replicas",
        1,
    )
    with (
        running_server(*arguments, port=free_port(), environment=environment) as server,
        openai.OpenAI(base_url=f"{server.status['http']}/v1", api_key="unused", max_retries=0) as client,
    ):
        ask = functools.partial(
            client.chat.completions.create, model="chat", messages=messages, temperature=0
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in ask(max_tokens=9, stream=True))
        assert text == byte_tokenizer().decode(greedy_without_a_cache(chat_prompt(messages), 9, context))
        assert ask(max_tokens=9).usage.prompt_tokens_details.cached_tokens > 0
        with pytest.raises(openai.BadRequestError, match="'n'"):
            ask(n=2)
        assert len(client.embeddings.create(model="encoder", input="a").data[0].embedding) == 4
        with ask(max_tokens=context, stream=True):
            assert server.metric("chats_running", "chat") == 1
        wait_until(lambda: not server.metric("chats_running", "chat"))
        assert server.metric("generated_tokens_total", "chat") < context / 2


@pytest.mark.slow
def test_the_proxies_take_the_certificate(cluster, models, pems):
    address, environment, _ = cluster
    arguments = ("--ray", address, "--tls-cert", pems / "cert.pem", "--tls-key", pems / "key.pem")
    with running_server(models["affine"], *arguments, port=free_port(), environment=environment) as server:
        assert server.status["http"].startswith("https://")
        server.trust(pems / "authority.pem")
        assert server.infer("affine", X)[1]["outputs"][1]["data"] == (-X).ravel().tolist()


@pytest.mark.slow
def test_a_second_server_of_the_same_models_takes_over(cluster, models):
    address, environment, replicas = cluster
    arguments, where = (models["affine"], "--ray", address), {"port": free_port(), "environment": environment}
    with (
        running_server(*arguments, **where) as first,
        running_server(*arguments, "--replicas", 1, **where) as second,
    ):
        first.process.terminate()
        assert first.process.wait(120) == 0
        assert second.http == first.http and len(replicas()) == 1
        assert second.infer("affine", X)[0] == 200
    assert second.process.returncode == 0
    wait_until(lambda: is_free(where["port"]))


@pytest.mark.slow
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
            server = Server(process, {"http": f"http://127.0.0.1:{port}", "grpc": None})
            assert server.infer("affine", np.ones((1, 4), np.float32))[1]["outputs"][0]["data"] == [3] * 4
        finally:
            process.communicate("\n", timeout=120)


@pytest.mark.slow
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
