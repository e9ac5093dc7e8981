"""`clinfer serve`"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from clinfer.cli import options
from clinfer.errors import ClinferError
from clinfer.readable import printable


def command(
    context: typer.Context,
    models: Annotated[
        list[str],
        typer.Argument(help="Files, folders or hf://owner/repo. Each is served under its stem or name."),
    ],
    port: Annotated[int, typer.Option(help="The HTTP port; 0 takes a free one.")] = 8000,
    grpc_port: Annotated[int | None, typer.Option(help="The gRPC port. [default: --port + 1]")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    device: Annotated[
        list[str] | None, typer.Option(help="A device to put a worker on. Repeatable. [default: auto]")
    ] = None,
    precision: options.Precision = None,
    fallback: options.Fallback = "warn",
    shape: options.Shapes = None,
    max_batch: Annotated[
        int, typer.Option(help="The most rows in a batch, or chats at once; 1 turns batching off.")
    ] = 32,
    max_delay_ms: Annotated[float, typer.Option(help="How long to wait for a fuller batch.")] = 0.0,
    max_queue: Annotated[int, typer.Option(help="Requests that may wait for a model; more get 429.")] = 128,
    queue_seconds: Annotated[float, typer.Option(help="A request that waits this long gets 503.")] = 30.0,
    hang_seconds: Annotated[float, typer.Option(help="A worker silent for this long is replaced.")] = 60.0,
    drain_seconds: Annotated[float, typer.Option(help="How long to go on answering after SIGTERM.")] = 30.0,
    max_request_mb: Annotated[float, typer.Option(help="A larger request gets 413.")] = 68.0,
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A folder or hf://owner/repo with tokenizer.json. [default: the model's]"),
    ] = None,
    cache_mb: Annotated[
        float | None,
        typer.Option(help="For a worker's chats. [default: a third of the device's free memory]"),
    ] = None,
    default_max_tokens: Annotated[int, typer.Option(help="For a chat that sets no limit.")] = 2048,
    token: Annotated[
        str | None, typer.Option(envvar="CLINFER_TOKEN", help="Require this bearer token.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve over TLS with this PEM certificate.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
    record: Annotated[Path | None, typer.Option(help="Append a trace that `bench --trace` replays.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Deploy on the Ray cluster there, or 'auto'.")
    ] = None,
    replicas: Annotated[int | None, typer.Option(help="Replicas on Ray. [default: one a node]")] = None,
    as_json: options.Json = False,
) -> None:
    """Serve models over the Open Inference Protocol (KServe v2) and OpenAI's API."""
    from clinfer import serving

    given = options.fields_given(context, serving.ServeOptions)
    settings = serving.ServeOptions(**given, devices=device or ["auto"], shapes=options.parse_shapes(shape))
    output = sys.stdout

    def announce(status: dict[str, Any]) -> None:
        text = json.dumps(status) if as_json else printable(_describe(status, max_batch))
        print(text, file=output, flush=True)

    shared: dict[str, Any] = {"host": host, "port": port, "tls_cert": tls_cert, "tls_key": tls_key}
    if ray is None:
        if replicas is not None:
            raise ClinferError("--replicas needs --ray. On one machine, repeat --device for more workers.")
        serving.serve(models, settings, grpc_port=grpc_port, on_ready=announce, **shared)
    elif grpc_port is not None:
        raise ClinferError("On Ray, models are served over HTTP only. Leave out --grpc-port.")
    else:
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its cluster's warnings there
            serving.serve_on_ray(
                models, settings, address=ray, replicas=replicas, on_ready=announce, **shared
            )


def _describe(status: dict[str, Any], max_batch: int) -> str:
    lines = []
    for model in status["models"]:
        if "workers" not in model:
            lines.append(f"{model['name']}: on Ray Serve")
            continue
        reason = model["why_unbatched"]
        batching = f"not batched: {reason}" if reason else f"batches of up to {max_batch} rows"
        lines.append(
            f"{model['name']}: on {', '.join(one['device'] for one in model['workers'])}; {batching}"
        )
        if model["text"]:
            lines.append(f"{model['name']}: at {status['http']}/v1, {model['text']}")
    for node in status.get("nodes", ()):
        lines.append(f"node {node['address']}: {', '.join(node['devices']) or 'no replica'}")
    grpc = f", gRPC at {status['grpc']}" if status["grpc"] else ""
    return "\n".join([*lines, f"Ready at {status['http']}{grpc}"])
