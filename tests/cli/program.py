import json
import os
import subprocess
import sys


def clinfer(*arguments, status=0, cwd=None, **variables):
    """Runs the real program, and holds it to its promise of no traceback."""
    command = [sys.executable, "-m", "clinfer", *map(str, arguments)]
    environment = (
        os.environ | {"CLINFER_DEVICE": "cpu"} | {name: str(item) for name, item in variables.items()}
    )
    finished = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment)
    assert "Traceback" not in finished.stderr, finished.stderr
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


def clinfer_json(*arguments, **options):
    return json.loads(clinfer(*arguments, "--json", **options).stdout)
