"""The same service as replicas on Ray Serve. Each replica chooses among its own node's devices."""

import re
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError, import_extra
from clinfer.serving.http_api import HttpApi
from clinfer.serving.options import ServeOptions
from clinfer.serving.server import OnReady, endpoint, resolve, warn_if_open
from clinfer.serving.service import Service, name_models

APPLICATION = "clinfer"

# Ray hides a node's GPUs, from OpenCL too, in a replica that reserves none. We can't reserve any:
# a fleet's nodes differ, and Ray doesn't count most OpenCL devices.
_KEEP_DEVICES_VISIBLE = {
    f"RAY_EXPERIMENTAL_NOSET_{variable}": "1"
    for variable in (
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "ONEAPI_DEVICE_SELECTOR",
    )
}


class Replica:
    async def __init__(self, models: Sequence[str], options: ServeOptions) -> None:  # type: ignore[misc]
        self._service = Service(models, options)
        self._api = HttpApi(self._service)
        await self._service.start()

    async def __call__(self, request: Any) -> Any:
        from starlette.responses import Response

        reply = await self._api.answer(request.scope, request.receive)
        headers = {name.decode(): value.decode() for name, value in reply.all_headers()}
        return Response(reply.body, int(reply.status), headers)

    async def __del__(self) -> None:  # Ray Serve awaits this when it retires a replica
        if hasattr(self, "_service"):
            await self._service.drain()


def ray_application(
    models: Sequence[str | Path],
    options: ServeOptions | None = None,
    *,
    replicas: int | None = None,
    cpus: float = 0.5,
    **deployment_options: Any,
) -> Any:
    """An application for `ray.serve.run`. Every node must be able to read `models`.

    Without `replicas` there is one on each node of the connected cluster.
    `deployment_options` go to `ray.serve.deployment`, and replace ours.
    """
    ray, ray_serve = import_extra("ray", "ray"), import_extra("ray.serve", "ray")
    options = options or ServeOptions()
    if options.record:
        raise ClinferError("Replicas on Ray can't share one trace file. Record on a single server.")
    if replicas is not None and replicas < 1:
        raise ClinferError(f"replicas is {replicas}. It must be 1 or more.")
    sources = [
        source if "://" in source else str(Path(source).absolute()) for source in name_models(models).values()
    ]
    settings: dict[str, Any] = {
        "name": "replica",
        "max_ongoing_requests": 2 * options.max_batch * len(options.devices),
        "max_queued_requests": options.max_queue,
        "graceful_shutdown_timeout_s": options.drain_seconds,
        "ray_actor_options": {"num_cpus": cpus, "runtime_env": {"env_vars": _KEEP_DEVICES_VISIBLE}},
        "logging_config": {"enable_access_log": False},
    }
    if replicas is not None:
        settings["num_replicas"] = replicas
    elif "autoscaling_config" not in deployment_options:
        if not ray.is_initialized():
            raise ClinferError("Give replicas=, or call ray.init() first so that the nodes can be counted.")
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= cpus]
        settings.update(num_replicas=len(nodes), max_replicas_per_node=1)
    return ray_serve.deployment(Replica, **{**settings, **deployment_options}).bind(sources, options)


def serve_on_ray(
    models: Sequence[str | Path],
    options: ServeOptions | None = None,
    *,
    address: str = "auto",
    replicas: int | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    on_ready: OnReady | None = None,
) -> None:
    """Deploy on a running cluster until SIGTERM or SIGINT, then drain and remove the deployment."""
    ray, ray_serve = import_extra("ray", "ray"), import_extra("ray.serve", "ray")
    options = options or ServeOptions()
    if address in ("", "local") or port == 0:
        raise ClinferError("On Ray, give a fixed port and the address of a running cluster, or 'auto'.")
    host = resolve(host, port)[1][0]
    warn_if_open(host, options)
    try:
        ray.init(address=address, log_to_driver=False, logging_level="warning")
    except (ConnectionError, ValueError) as error:
        raise ClinferError(f"Can't join a Ray cluster at '{address}': {error}") from None
    try:
        application = ray_application(models, options, replicas=replicas)
        ray_serve.start(http_options={"host": host, "port": port})
        stop = threading.Event()
        try:
            ray_serve.run(application, name=APPLICATION)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: stop.set())
            if on_ready:
                names = [{"name": name} for name in name_models(models)]
                on_ready({"http": f"http://{endpoint(host, port)}", "grpc": None, "models": names})
            stop.wait()
        except RuntimeError as error:
            raise ClinferError(
                f"Ray Serve could not start the replicas: {_cause(ray_serve) or error}"
            ) from None
        finally:
            ray_serve.delete(APPLICATION)
    finally:
        ray.shutdown()


def _cause(ray_serve: Any) -> str:
    """A failed deployment's status holds its replica's whole traceback."""
    application = ray_serve.status().applications.get(APPLICATION)
    messages = [deployment.message for deployment in application.deployments.values()] if application else []
    return "".join(re.findall(r"\wError: (.+)", "\n".join(messages))[-1:])
