import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_photograph_gets_the_answers_of_the_models_own_pipelines(tmp_path):
    for module in "torch", "transformers", "timm", "skimage":
        pytest.importorskip(module)
    # The exports go to a scratch cache, and the downloads stay in the usual one.
    hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HF_HOME": hub}
    example = Path(__file__).parents[2] / "examples/photograph.py"
    finished = subprocess.run([sys.executable, example], capture_output=True, text=True, env=environment)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert all(label in finished.stdout for label in ("espresso", "cup", "spoon"))
