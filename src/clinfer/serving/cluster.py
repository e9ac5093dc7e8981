"""The same service as replicas on Ray Serve. Each replica chooses among its own node's devices."""

import dataclasses
import signal
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from clinfer.errors import ClinferError, import_extra
from clinfer.serving import fleet
from clinfer.serving.options import ServeOptions
from clinfer.serving.pinning import Fingerprint
from clinfer.serving.server import OnReady, require_extra, require_main_thread, resolve, warn_if_open
from clinfer.serving.service import Service, name_models
from clinfer.serving.tenancy import deployed, deployment_name
from clinfer.serving.tls import check_tls

_CPUS = 0.5


class Replica:
    async def __init__(  # type: ignore[misc]
        self, models: Sequence[str], options: ServeOptions, fingerprints: dict[str, Fingerprint]
    ) -> None:
        require_extra()
        from clinfer.serving.http_api import HttpApi

        self._service = Service(models, options, fingerprints)
        self._api = HttpApi(self._service)
        await self._service.start()

    async def __call__(self, request: Any) -> Any:
        return await self._api.answer(request)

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
        nodes = fleet.survey_nodes(sources, options.devices, cpus)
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
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
    on_ready: OnReady | None = None,
) -> None:
    """Deploy on a running cluster until SIGTERM or SIGINT, then drain and remove the deployment."""
    require_main_thread()
    ray = import_extra("ray", "ray")
    options, tls = options or ServeOptions(), check_tls(tls_cert, tls_key)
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
        nodes = fleet.survey_nodes(sources, options.devices, _CPUS)
        application = _bind(sources, options, nodes, replicas, _CPUS, {})
        if (room := ray.cluster_resources().get("CPU", 0) // _CPUS) < (replicas or 0):
            raise ClinferError(f"The cluster's CPUs hold {room:g} replicas, and --replicas is {replicas}.")
        with deployed(application, deployment_name(sources), host, port, tls) as url:
            warn_if_open(urlsplit(url).hostname or host, options)
            if on_ready:
                names = [{"name": name} for name in name_models(models)]
                on_ready(
                    {"http": url, "grpc": None, "models": names, "nodes": [node.status() for node in nodes]}
                )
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
    return [*map(_on_any_node, name_models(models).values())]


def _on_any_node(place: str) -> str:
    return place if "://" in place else str(Path(place).absolute())


def _bind(
    sources: list[str],
    options: ServeOptions,
    nodes: Sequence[fleet.Node],
    replicas: int | None,
    cpus: float,
    overrides: dict[str, Any],
) -> Any:
    spread, actor = fleet.placement(nodes, replicas) if nodes else ({"num_replicas": replicas}, {})
    settings = {
        "name": deployment_name(sources),
        "max_ongoing_requests": 2 * options.max_batch * len(options.devices),
        "max_queued_requests": options.max_queue,
        "graceful_shutdown_timeout_s": options.drain_seconds,
        "ray_actor_options": {"num_cpus": cpus, "runtime_env": fleet.RUNTIME_ENV, **actor},
        "logging_config": {"enable_access_log": False},
        **({} if "autoscaling_config" in overrides else spread),
        **overrides,
    }
    if options.tokenizer:
        options = dataclasses.replace(options, tokenizer=_on_any_node(options.tokenizer))
    fingerprints = fleet.common_fingerprints(nodes) if nodes else fleet.fingerprints_here(sources)
    return (
        import_extra("ray.serve", "ray").deployment(Replica, **settings).bind(sources, options, fingerprints)
    )
