"""A model hub on loopback, for the real client to talk to."""

import contextlib
import functools
import hashlib
import http.server
import threading
from urllib.parse import unquote

import huggingface_hub

COMMIT = "c" * 40


@contextlib.contextmanager
def serving_hub(monkeypatch, cache, *, is_mirror=False):
    """Gives a dict to fill: from "revision/path" in owner/repo to a file's bytes, or to a status."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = files.get(unquote(self.path).removeprefix("/owner/repo/resolve/"), 404)
            status, body = (found, b"") if isinstance(found, int) else (200, found)
            self.send_response(status)
            if status == 200 or (status == 404 and not is_mirror):
                self.send_header("X-Repo-Commit", COMMIT)
            if status == 404 and not is_mirror:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's own retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield files
        finally:
            server.shutdown()
