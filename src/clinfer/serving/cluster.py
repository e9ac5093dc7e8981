"""The same service as replicas on Ray Serve. Each replica chooses among its own node's devices."""

import contextlib
import ipaddress
import re
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError, ClinferWarning, import_extra
from clinfer.serving.fleet import RUNTIME_ENV, Node, placement, survey_nodes
from clinfer.serving.http_api import HttpApi
from clinfer.serving.options import ServeOptions
from clinfer.serving.server import OnReady, endpoint, listen, require_main_thread, resolve, warn_if_open
from clinfer.serving.service import Service, name_models

APPLICATION = "clinfer"
_CPUS = 0.5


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

    async def check_health(self) -> None:
        """Ray replaces a replica that fails this several times running, as one that lost its device does."""
        if not self._service.is_ready():
            raise ClinferError("A model has no working worker.")

    async def __del__(self) -> None:  # Ray Serve awaits this when it retires a replica
        if hasattr(self, "_service"):
            await self._service.drain()


def ray_application(
    models: Sequence[str | Path],
    options: ServeOptions | None = None,
    *,
    replicas: int | None = None,
    cpus: float = _CPUS,
    **deployment_options: Any,
) -> Any:
    """An application for `ray.serve.run`, on the nodes of the connected cluster that can serve `models`.

    Without `replicas` there is one on each such node.
    `deployment_options` go to `ray.serve.deployment`, and replace ours.
    """
    options = options or ServeOptions()
    sources = _check(models, options, replicas)
    if import_extra("ray", "ray").is_initialized():
        nodes = survey_nodes(sources, options.devices, cpus)
    elif replicas or "autoscaling_config" in deployment_options:
        nodes = []  # as under `serve build`, which only reads the application
    else:
        raise ClinferError("Give replicas=, or call ray.init() first so that the nodes can be counted.")
    return _bind(sources, options, nodes, replicas, cpus, deployment_options)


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
    require_main_thread()
    ray, ray_serve = import_extra("ray", "ray"), import_extra("ray.serve", "ray")
    options = options or ServeOptions()
    sources = _check(models, options, replicas)
    if address in ("", "local") or port == 0:
        raise ClinferError("On Ray, give a fixed port and the address of a running cluster, or 'auto'.")
    host = resolve(host, port)[1][0]
    try:
        ray.init(address=address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError) as error:
        raise ClinferError(f"Can't join a Ray cluster at '{address}': {error}") from None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)  # Ray's own would leave the deployment behind
    try:
        nodes = survey_nodes(sources, options.devices, _CPUS)
        application = _bind(sources, options, nodes, replicas, _CPUS, {})
        if (room := ray.cluster_resources().get("CPU", 0) // _CPUS) < (replicas or 0):
            raise ClinferError(f"The cluster's CPUs hold {room:g} replicas, and --replicas is {replicas}.")
        with _proxy(ray_serve, host, port) as (host, port):
            warn_if_open(host, options)
            try:
                ray_serve.run(application, name=APPLICATION)
            except RuntimeError as error:
                cause = _cause(ray_serve) or error
                raise ClinferError(f"Ray Serve could not start the replicas: {cause}") from None
            if on_ready:
                names = [{"name": name} for name in name_models(models)]
                addresses = {"http": f"http://{endpoint(host, port)}", "grpc": None}
                on_ready({**addresses, "models": names, "nodes": [*map(asdict, nodes)]})
            threading.Event().wait()
    except KeyboardInterrupt:
        pass
    except (ray.exceptions.RayError, TimeoutError) as error:
        raise ClinferError(f"Ray failed: {' '.join(str(error).split())[-500:]}") from None
    finally:
        ray.shutdown()


def _check(models: Sequence[str | Path], options: ServeOptions, replicas: int | None) -> list[str]:
    """The models as other nodes must name them."""
    if options.record:
        raise ClinferError("Replicas on Ray can't share one trace file. Record on a single server.")
    if replicas is not None and replicas < 1:
        raise ClinferError(f"replicas is {replicas}. It must be 1 or more.")
    return [name if "://" in name else str(Path(name).absolute()) for name in name_models(models).values()]


def _bind(
    sources: list[str],
    options: ServeOptions,
    nodes: Sequence[Node],
    replicas: int | None,
    cpus: float,
    overrides: dict[str, Any],
) -> Any:
    spread, actor = placement(nodes, replicas) if nodes else ({"num_replicas": replicas}, {})
    settings = {
        "name": "replica",
        "max_ongoing_requests": 2 * options.max_batch * len(options.devices),
        "max_queued_requests": options.max_queue,
        "graceful_shutdown_timeout_s": options.drain_seconds,
        "ray_actor_options": {"num_cpus": cpus, "runtime_env": RUNTIME_ENV, **actor},
        "logging_config": {"enable_access_log": False},
        **({} if "autoscaling_config" in overrides else spread),
        **overrides,
    }
    return import_extra("ray.serve", "ray").deployment(Replica, **settings).bind(sources, options)


@contextlib.contextmanager
def _proxy(ray_serve: Any, host: str, port: int) -> Iterator[tuple[str, int]]:
    """Where Serve listens. On leaving, our application goes, and Serve too if it was started for that."""
    ours = not ray_serve.status().proxies
    try:
        if ours:
            listen(host, port).close()  # Ray would try a taken port for a minute, and then not say why
            address = ipaddress.ip_address(host)
            location = "EveryNode" if address.is_loopback or address.is_unspecified else "HeadOnly"
            ray_serve.start(location, http_options={"host": host, "port": port})
        actual = ray_serve.context._get_global_client().http_config  # no public call tells
        if (actual.host, actual.port) != (host, port):
            message = f"Ray Serve already listens on {endpoint(actual.host, actual.port)}, and stays there."
            warnings.warn(message, ClinferWarning, stacklevel=4)
        yield resolve(actual.host, actual.port)[1][:2]
    finally:
        applications = set(ray_serve.status().applications)
        if APPLICATION in applications:
            ray_serve.delete(APPLICATION)
        if ours and applications <= {APPLICATION}:
            ray_serve.shutdown()


def _cause(ray_serve: Any) -> str:
    """A failed deployment's status holds its replica's whole traceback."""
    application = ray_serve.status().applications.get(APPLICATION)
    messages = [deployment.message for deployment in application.deployments.values()] if application else []
    return "".join(re.findall(r"\wError: (.+)", "\n".join(messages))[-1:])
