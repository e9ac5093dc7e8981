"""A process's records, one JSON object a line, written as they come so that a crash loses little."""

import collections
import json
import os


class Log:
    def __init__(self, path: str) -> None:
        self._path = path
        self._pending: collections.deque[dict[str, object]] = collections.deque()

    def add(self, **record: object) -> None:
        self._pending.append(record)

    def flush(self) -> bool:
        """False once the profiler has gone. No descriptor is kept: daemons close those they inherit."""
        lines = [json.dumps(self._pending.popleft()) + "\n" for _ in range(len(self._pending))]
        try:
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            try:
                os.write(descriptor, "".join(lines).encode())
            finally:
                os.close(descriptor)
        except OSError:
            return False
        return True
