"""Pages as Chromium shows them, with no network."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

# Each frame has a window's width of its own, so one start of the browser tries them all.
_FRAMES = """<body>{frames}<script>onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].flatMap(frame =>
    [...frame.contentDocument.querySelectorAll("html, body *:not(svg *)")]
      .filter(part => part.clientWidth && part.scrollWidth > part.clientWidth + 1)
      .map(part => `${{part.tagName}} at ${{frame.width}} px`)))</script></body>"""


def shown_by_browser(page, folder):
    browser = shutil.which("chromium") or pytest.skip("needs Chromium")
    (file := folder / "shown.html").write_text(page, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder / 'browser'}"]
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    return subprocess.run(
        [*command, offline, file.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout


def sideways_overflow(page, folder):
    """The parts of the page that hold more than their width."""
    frames = "".join(
        f'<iframe width={width} srcdoc="{html.escape(page)}"></iframe>' for width in (360, 500, 820, 1200)
    )
    shown = shown_by_browser('<meta charset="utf-8">' + _FRAMES.format(frames=frames), folder)
    return json.loads(re.search("<body>(.*)</body>", shown, re.DOTALL)[1])
