"""The rule in conftest.py by which CI notices a test that no longer runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPING = {
    "test_allowed.py": "def test(): pytest.skip('needs an NVIDIA GPU')",
    "test_called.py": "def test(): pytest.skip('needs luck')",
    "test_marked.py": "@pytest.mark.skip\ndef test(): pass",
    "test_module.py": "pytest.importorskip('no_such_module')",
}


@pytest.mark.parametrize(("ci", "verdict"), [("", "4 skipped"), ("true", "1 failed, 1 skipped, 2 errors")])
def test_in_ci_only_a_listed_reason_excuses_a_skip(tmp_path, ci, verdict):
    (tmp_path / "conftest.py").write_text(Path(__file__).with_name("conftest.py").read_text())
    for name, text in SKIPPING.items():
        (tmp_path / name).write_text(f"import pytest\n{text}\n")
    command = [sys.executable, "-m", "pytest", "--quiet", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1].startswith(verdict), done.stdout
    assert done.returncode == bool(ci)
