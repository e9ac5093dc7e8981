"""Prometheus metrics."""

import functools
from collections.abc import Callable
from typing import Any

from clinfer.errors import import_extra

_SECONDS = tuple(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2.5, 5))
_ROWS = tuple(2**power for power in range(9))
_RATES = tuple(digit * 10**power for power in range(4) for digit in (1, 2, 5))


class Metrics:
    def __init__(self) -> None:
        self._library = prometheus = import_extra("prometheus_client", "serve")
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)

        def declare(kind: Any, name: str, meaning: str, *labels: str, **details: object) -> Any:
            return kind(f"clinfer_{name}", meaning, ["model", *labels], registry=self._registry, **details)

        counter, gauge, histogram = prometheus.Counter, prometheus.Gauge, prometheus.Histogram
        self.requests = declare(counter, "requests", "Inference requests, by HTTP status.", "status")
        self.restarts = declare(counter, "worker_restarts", "Workers that crashed or hung.")
        self.queue_length = declare(gauge, "queue_length", "Requests waiting.")
        self.workers = declare(gauge, "workers_ready", "Workers that can take work.")
        self.queue = declare(histogram, "queue_seconds", "A request's wait for a worker.", buckets=_SECONDS)
        self.transfer = declare(
            histogram, "transfer_seconds", "A batch's way to the device and back.", buckets=_SECONDS
        )
        self.compute = declare(histogram, "compute_seconds", "A batch's run on the device.", buckets=_SECONDS)
        self.batch_rows = declare(histogram, "batch_rows", "Rows in a batch.", buckets=_ROWS)
        self.first_token = declare(
            histogram, "first_token_seconds", "From a request to its first token.", buckets=_SECONDS
        )
        self.tokens_per_second = declare(
            histogram, "tokens_per_second", "An answer's rate after its first token.", buckets=_RATES
        )
        self.prompt_tokens = declare(counter, "prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = declare(
            counter, "cached_tokens", "Tokens of prompts that were found in the cache."
        )
        self.generated_tokens = declare(counter, "generated_tokens", "Tokens that were generated.")
        self.chats = declare(gauge, "chats_running", "Chats that have their room in the cache.")
        self.cache_bytes = declare(
            gauge, "cache_bytes", "Set aside for running chats, and kept from earlier ones."
        )

    def render(self) -> bytes:
        return self._library.generate_latest(self._registry)


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(
        self, metrics: Metrics, model: str, queue_length: Callable[[], int], workers: Callable[[], int]
    ) -> None:
        self.requests = functools.cache(lambda status: metrics.requests.labels(model, str(int(status))))
        self.restarts = metrics.restarts.labels(model)
        self.queue = metrics.queue.labels(model)
        self.transfer = metrics.transfer.labels(model)
        self.compute = metrics.compute.labels(model)
        self.batch_rows = metrics.batch_rows.labels(model)
        metrics.queue_length.labels(model).set_function(queue_length)
        metrics.workers.labels(model).set_function(workers)


class ChatMetrics:
    """The further series of a language model."""

    def __init__(
        self, metrics: Metrics, model: str, running: Callable[[], int], cache_bytes: Callable[[], int]
    ) -> None:
        self.first_token = metrics.first_token.labels(model)
        self.tokens_per_second = metrics.tokens_per_second.labels(model)
        self.prompt_tokens = metrics.prompt_tokens.labels(model)
        self.cached_tokens = metrics.cached_tokens.labels(model)
        self.generated_tokens = metrics.generated_tokens.labels(model)
        metrics.chats.labels(model).set_function(running)
        metrics.cache_bytes.labels(model).set_function(cache_bytes)
