"""The life of a server on one machine: listen, warm up, serve, drain."""

import asyncio
import gc
import ipaddress
import socket
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError, ClinferWarning, import_extra
from clinfer.serving.options import ServeOptions
from clinfer.serving.service import Service
from clinfer.serving.tls import Tls, check_tls

OnReady = Callable[[dict[str, Any]], None]

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep idle connections
_FLUSH_SECONDS = 5


def serve(
    models: Sequence[str | Path],
    options: ServeOptions | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    grpc_port: int | None = None,
    tls_cert: str | Path | None = None,
    tls_key: str | Path | None = None,
    on_ready: OnReady | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT, then drain. Port 0 takes a free port; gRPC's is `port` + 1 by default.

    `on_ready` gets the addresses and the models' workers once every model is warm.
    """
    require_main_thread()
    require_extra()
    options, tls = options or ServeOptions(), check_tls(tls_cert, tls_key)
    new_loop = import_extra("uvloop", "serve").new_event_loop
    with listen(host, port) as listener, asyncio.Runner(loop_factory=new_loop) as runner:
        warn_if_open(listener.getsockname()[0], options)
        if grpc_port is None:
            grpc_port = _port_beside(host, port)
        runner.run(_run(Service(models, options), listener, grpc_port, tls, on_ready))


def require_extra() -> None:
    """So that what is missing is named at the start, and not by some request."""
    for module in ("loky", "starlette"):
        import_extra(module, "serve")


def require_main_thread() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise ClinferError("Serve from the main thread, which alone receives signals.")


def warn_if_open(host: str, options: ServeOptions) -> None:
    if options.token is None and not ipaddress.ip_address(host).is_loopback:
        warnings.warn(
            f"Anyone who can reach {host} can use this server. Set CLINFER_TOKEN to require a token.",
            ClinferWarning,
            stacklevel=3,
        )


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    if not 0 <= port <= 65535:
        raise ClinferError(f"Port {port} is not between 0 and 65535.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ClinferError(f"Can't listen on '{host}': {error}.") from None
    return family, address


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int) -> socket.socket:
    family, address = resolve(host, port)
    try:
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ClinferError(
            f"Can't listen on {endpoint(host, port)}: {error.strerror}. Choose another port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def _port_beside(host: str, port: int) -> int:
    if port == 0:
        return 0
    try:
        listen(host, port + 1).close()
    except ClinferError:
        message = f"Port {port + 1} is not free, so gRPC takes another. Choose one with --grpc-port."
        warnings.warn(message, ClinferWarning, stacklevel=3)
        return 0
    return port + 1


def _build_http_server(service: Service, tls: Tls | None, stop: asyncio.Event) -> Any:
    from clinfer.serving.http_api import HttpApi

    uvicorn, loop = import_extra("uvicorn", "serve"), asyncio.get_running_loop()

    class DrainingServer(uvicorn.Server):  # type: ignore[name-defined]
        def handle_exit(self, *_signal: object) -> None:
            loop.call_soon_threadsafe(stop.set)  # the listener stays open until the drain is over

    config = uvicorn.Config(
        HttpApi(service),
        http="h11",  # with httptools, a request that offers an upgrade loses its body
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        **(tls.ssl_options() if tls else {}),
    )
    return DrainingServer(config)


def _calm_the_collector() -> None:
    """At Python's default threshold it walks every waiting request's objects many times a batch."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


async def _run(
    service: Service, listener: socket.socket, grpc_port: int, tls: Tls | None, on_ready: OnReady | None
) -> None:
    from clinfer.serving.grpc_api import GrpcApi  # workers import this package, and need no protobuf

    host, port = listener.getsockname()[:2]
    stop = asyncio.Event()
    http_server = _build_http_server(service, tls, stop)
    listen(host, grpc_port).close()  # gRPC's own message for a taken port doesn't say so
    grpc_server, grpc_port = GrpcApi(service).build_server(endpoint(host, grpc_port), tls)
    await grpc_server.start()
    serving = asyncio.create_task(http_server.serve([listener]))
    stopping, starting = asyncio.create_task(stop.wait()), asyncio.create_task(service.start())
    try:
        await asyncio.wait([starting, stopping, serving], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
            _calm_the_collector()
            if on_ready:
                url = f"{'https' if tls else 'http'}://{endpoint(host, port)}"
                on_ready({"http": url, "grpc": endpoint(host, grpc_port), "models": service.status()})
            await asyncio.wait([stopping, serving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        starting.cancel()
        await service.drain()
        http_server.should_exit = True
        await asyncio.gather(serving, grpc_server.stop(_FLUSH_SECONDS))
