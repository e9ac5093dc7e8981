import signal
import subprocess
import sys

KILLED_MEANWHILE = """
import asyncio, os, signal, time
from clinfer.serving.offload import in_process
async def main():
    print(await in_process(True, os.getpid) != os.getpid(), flush=True)
    asyncio.get_running_loop().call_later(0.2, os.kill, os.getpid(), signal.SIGKILL)
    await in_process(True, time.sleep, 300)
asyncio.run(main())
"""


def test_the_converting_processes_end_with_a_killed_server():
    """They share its output, which stays open until the last has ended."""
    done = subprocess.run([sys.executable, "-c", KILLED_MEANWHILE], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, b"True\n")
