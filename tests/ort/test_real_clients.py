import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

pytestmark = pytest.mark.slow

STRICT = ("--engine", "clinfer", "--fallback", "error")


def test_rapidocr_reads_the_same_text(launch, tmp_path):
    pytest.importorskip("rapidocr")
    lines = ["Receipt 20417", "Two coffees and a scone", "Total: 11.85"]
    page = Image.new("RGB", (420, 180), "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((20, 20 + 50 * number), line, "black", font_size=28)
    page.rotate(2, Image.Resampling.BILINEAR, fillcolor="white").save(tmp_path / "page.png")
    # Naming the packaged models keeps rapidocr from ever fetching one.
    folder = Path(importlib.util.find_spec("rapidocr").origin).parent / "models"
    paths = {
        f"{part}.model_path": str(max(folder.glob(f"*_{part.lower()}_*.onnx")))
        for part in ("Det", "Cls", "Rec")
    }
    program = f"""
import json, rapidocr
print(json.dumps(rapidocr.RapidOCR(params={paths!r})("page.png").txts))
"""
    ours, theirs = launch(program, *STRICT), launch(program, launcher=False)
    assert ours.returncode == 0, ours.stderr
    assert ours.stderr.count("clinfer.ort: ") == 3 and "left to" not in ours.stderr
    assert json.loads(ours.stdout) == json.loads(theirs.stdout)
    assert all(word in ours.stdout for word in ("20417", "coffees", "11.85"))


def test_piper_speaks(launch, tmp_path):
    pytest.importorskip("piper")
    from huggingface_hub import hf_hub_download

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice, settings = (hf_hub_download("rhasspy/piper-voices", file) for file in (name, name + ".json"))
    program = f"""
import numpy as np, piper
voice = piper.PiperVoice.load({voice!r}, {settings!r})
text = "Any device will do. Even this one."
steady = piper.SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
takes = [voice.synthesize(text, way) for way in (steady, None)]
speech = [np.concatenate([chunk.audio_float_array for chunk in take]) for take in takes]
np.savez(voice.session.get_providers()[0], *speech)
"""
    for result in (launch(program, *STRICT), launch(program, launcher=False)):
        assert result.returncode == 0, result.stderr
    steady, lively = np.load(tmp_path / "OpenCLExecutionProvider.npz").values()
    expected, _ = np.load(tmp_path / "CPUExecutionProvider.npz").values()
    assert steady.shape == expected.shape
    # Under -60 dB: the samples are scaled to a peak of 1.
    assert np.abs(steady - expected).max() < 1e-3
    assert 0.7 < len(lively) / len(steady) < 1.4 and 0.5 < lively.std() / steady.std() < 2
