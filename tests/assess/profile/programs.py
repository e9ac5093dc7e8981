"""Programs whose time goes almost wholly to one thing, so that a busy machine can't change the answer."""

import socket
import subprocess
import sys
import textwrap

PRELUDE = """\
import time

def repeat(step, seconds=1.0):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        step()

def spin(count=200_000):
    total = 0
    for number in range(count):
        total += number * number
"""


def write_script(folder, body, name="program.py"):
    script = folder / name
    script.write_text(PRELUDE + textwrap.dedent(body))
    return str(script)


def line_of(script, text):
    with open(script) as lines:
        return next(number for number, line in enumerate(lines, 1) if text in line)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def clinfer(*arguments, cwd=None):
    command = [sys.executable, "-m", "clinfer", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=300)
