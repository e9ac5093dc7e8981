"""The server's figures against their goals: `python -m benchmarks.serving`.

Each figure comes from a real `clinfer serve` on loopback. The clients share its machine, so they send
bytes that were encoded once and read no more of an answer than its status and length.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.catalog import MODELS, Case
from benchmarks.files import make_file, model_path
from clinfer.assess.bench.workload import poisson_arrivals
from clinfer.cli.printing import print_json, print_table
from clinfer.engine.session import WarmSession
from clinfer.host import usable_cores
from clinfer.models.sources import resolve_source
from clinfer.serving.protocol import HEADER_LENGTH, encode_body

BACK_TO_BACK, AFTER_IDLING = (3000, 0), (200, 0.01)  # small requests, and the seconds between them
SATURATING_CONNECTIONS = 96  # three full batches, and fewer than the queue holds
MAX_CONNECTIONS = 512
ANSWER_SECONDS = 60
FLAT_MEMORY_GROWTH = 0.02


class Connection(asyncio.BufferedProtocol):
    """One kept-alive HTTP connection."""

    buffer = memoryview(bytearray(1 << 20))  # shared: bodies are thrown away

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.answer: asyncio.Future[int] | None = None

    def connection_lost(self, error: Exception | None) -> None:
        if self.answer and not self.answer.done():
            self.answer.set_exception(ConnectionError())

    def ask(self, request: bytes) -> asyncio.Future[int]:
        self.head, self.left, self.status = b"", 0, 0
        self.answer = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self.answer

    def get_buffer(self, _hint: int) -> memoryview:
        return self.buffer

    def buffer_updated(self, size: int) -> None:
        if not self.status:
            earlier = len(self.head)
            self.head += self.buffer[: min(size, 1024)]
            if (end := self.head.find(b"\r\n\r\n")) < 0:
                return
            length = re.search(rb"(?i)\ncontent-length: (\d+)", self.head)
            self.status, self.left = int(self.head[9:12]), int(length[1]) + end + 4 - earlier
        self.left -= size
        if not self.left and not self.answer.done():
            self.answer.set_result(self.status)


async def connect(port: int) -> Connection:
    return (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port))[1]


async def closed_loop(port: int, request: bytes, connections: int, seconds: float) -> float:
    """Answers a second, once the first fifth of the time has passed."""
    begin, end = time.monotonic() + seconds / 5, time.monotonic() + seconds

    async def client() -> int:
        connection, answered = await connect(port), 0
        while time.monotonic() < end:
            status = await connection.ask(request)
            answered += status == 200 and begin <= time.monotonic() < end
        connection.transport.close()
        return answered

    return sum(await asyncio.gather(*(client() for _ in range(connections)))) / (end - begin)


async def open_loop(port: int, request: bytes, rate: float, seconds: float, seed: int, most: int) -> Counter:
    """Requests by status, 0 for none. "good" counts results in the last four fifths of the time."""
    idle: asyncio.Queue[Connection] = asyncio.Queue()
    for _ in range(most):
        idle.put_nowait(await connect(port))
    counts: Counter = Counter()
    start = time.monotonic()

    async def send() -> None:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                connection = await idle.get()
                status = await connection.ask(request)
            idle.put_nowait(connection)
        except (TimeoutError, ConnectionError):
            status = 0
        counts[status] += 1
        counts["good"] += status == 200 and seconds / 5 <= time.monotonic() - start < seconds

    async with asyncio.TaskGroup() as tasks:
        for due in poisson_arrivals(round(rate * seconds), seconds, seed).tolist():
            await asyncio.sleep(max(0, start + due - time.monotonic()))
            tasks.create_task(send())
    return counts


async def round_trips(port: int, request: bytes, count: int, pause: float) -> list[float]:
    connection, seconds = await connect(port), []
    for _ in range(count):
        await asyncio.sleep(pause)
        began = time.perf_counter()
        if await connection.ask(request) != 200:
            raise RuntimeError("The server refused the small request.")
        seconds.append(time.perf_counter() - began)
    connection.transport.close()
    return seconds


def run_client(function: Any, *arguments: object) -> Any:
    return asyncio.run(function(*arguments))


@contextlib.contextmanager
def server(model: Path, settings: argparse.Namespace, *more: str) -> Iterator[tuple[int, list[int], dict]]:
    """Its port, its processes' ids, and what it says of the model."""
    command = [sys.executable, "-m", "clinfer", "serve", str(model), "--port=0", "--json", *more]
    command += [f"--device={settings.device}", f"--precision={settings.precision}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            status = json.loads(process.stdout.readline() or sys.exit("The server did not start."))
            (served,) = status["models"]
            yield int(status["http"].rpartition(":")[2]), [process.pid, served["workers"][0]["pid"]], served
        finally:
            process.terminate()


def export_minilm(folder: Path) -> Path:
    """In another process, so that PyTorch's threads are gone before anything is timed."""
    case = Case("minilm-torch", exporter="script", open_sizes=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        apart.submit(make_file, case, folder, offline=True).result()
    return model_path(case, folder)


def http_request(model: Path, feeds: dict[str, np.ndarray]) -> bytes:
    body, length = encode_body({"parameters": {"binary_data_output": True}}, "inputs", feeds, feeds)
    lines = (f"POST /v2/models/{model.stem}/infer HTTP/1.1", "Host: 127.0.0.1", f"{HEADER_LENGTH}: {length}")
    return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", ""]).encode() + body


def resident_megabytes(pids: list[int]) -> float:
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) for status in statuses) / 1024


def added_latency(settings: argparse.Namespace, folder: Path) -> dict[str, float]:
    case = Case("one-node")
    make_file(case, folder, offline=True)
    model, feeds = model_path(case, folder), case.feeds()
    session = WarmSession(model, device=settings.device, precision=settings.precision)

    def direct(count: int, pause: float) -> Iterator[float]:
        for _ in range(count):
            if pause:
                time.sleep(pause)
            began = time.perf_counter()
            session.run(None, feeds)
            yield time.perf_counter() - began

    figures, request = {}, http_request(model, feeds)
    with server(model, settings) as (port, _, _):
        for name, pace in ("added_ms", BACK_TO_BACK), ("added_after_idling_ms", AFTER_IDLING):
            served = statistics.median(asyncio.run(round_trips(port, request, *pace)))
            figures[name] = (served - statistics.median(direct(*pace))) * 1e3
    return figures


def under_load(settings: argparse.Namespace, model: Path, pool: ProcessPoolExecutor) -> dict[str, Any]:
    request = http_request(model, Case("minilm", length=settings.length).feeds())
    clients, seconds = settings.clients, settings.seconds

    def capacity(port: int) -> float:
        arguments = (closed_loop, port, request, SATURATING_CONNECTIONS // clients, seconds)
        jobs = [pool.submit(run_client, *arguments) for _ in range(clients)]
        return sum(job.result() for job in jobs) or sys.exit("No answer came in time. Raise --seconds.")

    with server(model, settings, "--max-batch=1") as (port, _, _):
        unbatched = capacity(port)
    with server(model, settings) as (port, pids, served):
        batched, long = capacity(port), 2 * seconds
        jobs = [
            pool.submit(
                run_client,
                open_loop,
                port,
                request,
                2 * batched / clients,
                long,
                seed,
                MAX_CONNECTIONS // clients,
            )
            for seed in range(clients)
        ]
        memory = []
        for _ in range(4):
            time.sleep(long / 4)
            memory.append(resident_megabytes(pids))
        counts = sum((job.result() for job in jobs), Counter())
    good = counts.pop("good", 0)
    return {
        "device": served["workers"][0]["device"],
        "why_unbatched": served["why_unbatched"],
        "unbatched_rate": unbatched,
        "batched_rate": batched,
        "goodput_share": good / (0.8 * long) / batched,
        "statuses": dict(counts),
        "megabytes": memory,
    }


def goals(figures: dict[str, Any]) -> list[tuple[str, str, str, bool]]:
    first, last = figures["megabytes"][0], figures["megabytes"][-1]
    silent, total = figures["statuses"].get(0, 0), sum(figures["statuses"].values())
    idled = figures["added_after_idling_ms"]
    gain = figures["batched_rate"] / figures["unbatched_rate"]
    rates = f"{gain:.2f}× ({figures['unbatched_rate']:,.0f} to {figures['batched_rate']:,.0f} a second)"
    return [
        ("Added to a small request", f"{figures['added_ms']:.3f} ms", "under 1 ms", figures["added_ms"] < 1),
        ("The same, 10 ms apart", f"{idled:.3f} ms", "under 1 ms", idled < 1),
        (
            "Goodput at twice capacity",
            f"{figures['goodput_share']:.0%}",
            "over 85%",
            figures["goodput_share"] > 0.85,
        ),
        (
            "Memory meanwhile",
            f"{first:.0f} to {last:.0f} MB",
            "flat",
            last < first * (1 + FLAT_MEMORY_GROWTH),
        ),
        ("Unanswered meanwhile", f"{silent} of {total:,}", "none", not silent),
        ("Throughput from batching", rates, "3× on an H100", gain >= 3),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODELS["minilm"].address, help="MiniLM, as a file or an address")
    parser.add_argument("--offline", action="store_true", help="export MiniLM with random weights instead")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--length", type=int, default=32, help="tokens in a request")
    parser.add_argument(
        "--seconds", type=float, default=10, help="for each capacity; overload takes twice that"
    )
    parser.add_argument("--clients", type=int, default=max(1, min(8, usable_cores() // 2)), help="processes")
    parser.add_argument("--json", action="store_true")
    settings = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        model = export_minilm(Path(folder)) if settings.offline else resolve_source(settings.model).path
        with ProcessPoolExecutor(settings.clients, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(time.sleep, [0.5] * settings.clients))  # start them all before anything is timed
            figures = under_load(settings, model, pool)
        figures |= added_latency(settings, Path(folder))
    if settings.json:
        print_json({"settings": vars(settings), "cores": usable_cores(), **figures})
    else:
        rows = [(*texts, "met" if met else "not met") for *texts, met in goals(figures)]
        title = f"{figures['device']}, {settings.precision}, {settings.length} tokens a request"
        print_table(["Figure", ">Measured", "Goal", ""], rows, title=title)


if __name__ == "__main__":
    main()
