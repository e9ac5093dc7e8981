"""Our place in a cluster's Ray Serve, which other applications and other servers of ours share."""

import contextlib
import hashlib
import ipaddress
import itertools
import re
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from clinfer.errors import ClinferError, ClinferWarning, import_extra
from clinfer.serving.server import endpoint, listen, resolve
from clinfer.serving.tls import Tls

_FIRST_APPLICATION = "clinfer"
_OUR_CONTROLLER = "our controller"


def deployment_name(sources: Sequence[str]) -> str:
    """By which a later server knows an application of the same models."""
    return "replica-" + hashlib.sha256(repr(sorted(sources)).encode()).hexdigest()[:8]


@contextlib.contextmanager
def deployed(application: Any, deployment: str, host: str, port: int, tls: Tls | None) -> Iterator[str]:
    """Gives the application's URL. On leaving it goes, unless a later server has taken it over."""
    ray_serve = import_extra("ray.serve", "ray")
    with contextlib.ExitStack() as cleanup:
        with _our_turn():
            url = cleanup.enter_context(_proxy(ray_serve, host, port, tls))
            applications = ray_serve.status().applications
            name, owner = _application_name(applications, deployment), uuid.uuid4().hex
            prefix = "" if name == _FIRST_APPLICATION else f"/{name}"
            earlier_owner = _read_note(name) if name in applications else None
            _write_note(name, owner)
            cleanup.callback(_remove, ray_serve, name, owner)
            try:
                ray_serve.run(application, name=name, route_prefix=prefix or "/")
            except BaseException as error:
                if earlier_owner:  # a failed update must not remove the replicas that still serve
                    _write_note(name, earlier_owner)
                if not isinstance(error, RuntimeError):
                    raise
                cause = _cause(ray_serve, name) or error
                raise ClinferError(f"Ray Serve could not start the replicas: {cause}") from None
        yield url + prefix


def _application_name(applications: dict[str, Any], deployment: str) -> str:
    """That of the same models, or else the first free one."""
    names = (f"{_FIRST_APPLICATION}-{number}" for number in itertools.count(2))
    free = next(name for name in itertools.chain([_FIRST_APPLICATION], names) if name not in applications)
    ours = (name for name in applications if re.fullmatch(rf"{_FIRST_APPLICATION}(-\d+)?", name))
    return next((name for name in ours if deployment in applications[name].deployments), free)


class _Turn:
    """Only one actor can have a name, and it ends with the process that made it: a lock for the cluster."""


@contextlib.contextmanager
def _our_turn() -> Iterator[None]:
    """Or two servers that start together would choose the same name."""
    ray = import_extra("ray", "ray")
    turn = ray.remote(num_cpus=0)(_Turn).options(name="turn", namespace="clinfer")
    while True:
        with contextlib.suppress(ValueError):
            actor = turn.remote()
            break
        time.sleep(0.5)
    try:
        yield
    finally:
        ray.kill(actor)


@contextlib.contextmanager
def _proxy(ray_serve: Any, host: str, port: int, tls: Tls | None) -> Iterator[str]:
    """Gives Serve's URL. If one of our servers started it, it ends with the last application."""
    is_new = not ray_serve.status().proxies
    if is_new:
        listen(host, port).close()  # Ray would try a taken port for a minute, and then not say why
        address = ipaddress.ip_address(host)
        location = "EveryNode" if address.is_loopback or address.is_unspecified else "HeadOnly"
        ray_serve.start(location, {"host": host, "port": port, **(tls.ssl_options() if tls else {})})
    client = ray_serve.context._get_global_client()  # no public call tells these
    actual, controller = client.http_config, client.get_serve_details()["controller_info"]["actor_id"]
    if is_new:
        _write_note(_OUR_CONTROLLER, controller)
    try:
        if tls and actual.ssl_certfile != str(tls.cert):
            raise ClinferError(
                f"Ray Serve already runs on this cluster without the certificate '{tls.cert}', and can't "
                "take it now. Stop it first, with `serve shutdown`."
            )
        if (actual.host, actual.port) != (host, port):
            message = f"Ray Serve already listens on {endpoint(actual.host, actual.port)}, and stays there."
            warnings.warn(message, ClinferWarning, stacklevel=1)
        scheme = "https" if actual.ssl_certfile else "http"
        yield f"{scheme}://{endpoint(*resolve(actual.host, actual.port)[1][:2])}"
    finally:
        if _read_note(_OUR_CONTROLLER) == controller and not ray_serve.status().applications:
            ray_serve.shutdown()


def _remove(ray_serve: Any, name: str, owner: str) -> None:
    if _read_note(name) == owner and name in ray_serve.status().applications:
        ray_serve.delete(name)


def _write_note(key: str, text: str) -> None:
    """In the cluster's own store, since Serve's status doesn't change with who deployed last."""
    import_extra("ray.experimental.internal_kv", "ray")._internal_kv_put(key, text, namespace="clinfer")


def _read_note(key: str) -> str:
    store = import_extra("ray.experimental.internal_kv", "ray")
    return (store._internal_kv_get(key, namespace="clinfer") or b"").decode()


def _cause(ray_serve: Any, name: str) -> str:
    """A failed deployment's status holds its replica's whole traceback."""
    application = ray_serve.status().applications.get(name)
    messages = [deployment.message for deployment in application.deployments.values()] if application else []
    return "".join(re.findall(r"\wError: (.+)", "\n".join(messages))[-1:])
