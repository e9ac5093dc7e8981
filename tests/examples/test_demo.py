"""`make demo`, and its real model against ONNX Runtime."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download

import clinfer
from examples import demo
from tests.small_models import assert_close


@pytest.fixture(scope="module")
def minilm():
    try:
        hf_hub_download(demo.REPOSITORY, "tokenizer.json")
        return hf_hub_download(demo.REPOSITORY, "onnx/model.onnx")
    except Exception as error:  # the hub's client and its HTTP library have many classes of error
        pytest.skip(f"needs the model hub: {error}")


def test_the_demo_ranks_the_answer_first(minilm, cpu_device):
    environment = os.environ | {"CLINFER_DEVICE": "cpu"}
    done = subprocess.run(
        [sys.executable, Path(demo.__file__)], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr
    ranking = sorted(demo.SENTENCES, key=done.stdout.index)
    assert ranking[0].startswith("Fusing layers")
    assert f" ms on {cpu_device.name}" in done.stdout


def test_minilm_takes_new_shapes_with_no_build_and_no_more_memory(minilm, cpu_device):
    session = clinfer.InferenceSession(minilm, device=cpu_device, fallback="error")
    judge, random = onnxruntime.InferenceSession(minilm), np.random.default_rng(0)

    def feeds(batch, length):
        ids = random.integers(0, 30522, (batch, length))
        mask = np.arange(length) < random.integers(1, length + 1, (batch, 1))
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": ids % 2}

    session.run(None, feeds(4, 26))
    first = session.stats
    for batch in range(1, 5):
        for length in range(1, 26):
            given = feeds(batch, length)
            assert_close(session.run(None, given), judge.run(None, given), 1e-4)
    assert session.stats.kernels_built == first.kernels_built
    assert session.stats.device_bytes <= first.device_bytes + (1 << 20)  # pooled inputs and outputs
