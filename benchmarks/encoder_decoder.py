"""T5 under Optimum, on ONNX Runtime and under `clinfer.ort`: `python -m benchmarks.encoder_decoder`.

Each engine has a process, and the two take turns at the same greedy text. It needs `optimum-onnx`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

from benchmarks.files import default_folder
from clinfer.device.discovery import select_device

MODEL = "google-t5/t5-small"
_PROGRAM = """
import json, sys, time
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer

folder, tokens = sys.argv[1], int(sys.argv[2])
model = ORTModelForSeq2SeqLM.from_pretrained(folder)
text = "Translate to German: The camera by the gate saw two cars and a bicycle before the rain began."
prompt = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
for _ in sys.stdin:
    began = time.perf_counter()
    made = model.generate(**prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    print(json.dumps([time.perf_counter() - began, made[0].tolist()]), flush=True)
    for part in model.parts:
        getattr(part.session, "warm_up", lambda: None)()
"""
_REST = 0.3  # seconds in which the other engine's threads stop spinning


def exported(folder: Path) -> Path:
    if not (folder / "decoder_model_merged.onnx").exists():
        from optimum.exporters.onnx import main_export

        main_export(MODEL, folder, task="text2text-generation-with-past", do_validation=False)
    return folder


def turn(process: "subprocess.Popen[str]") -> tuple[float, list[int]]:
    time.sleep(_REST)
    print(file=process.stdin, flush=True)
    assert process.stdout
    seconds, tokens = json.loads(process.stdout.readline())
    return seconds, tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", type=Path, default=default_folder(), help="of models")
    parser.add_argument("--json", type=Path, metavar="FILE")
    asked = parser.parse_args()
    program = ["-c", _PROGRAM, str(exported(asked.folder / MODEL.split("/")[1])), str(asked.tokens)]
    launcher = ["-m", "clinfer.ort", "--engine", "clinfer", "--fallback", "error", "--device", asked.device]
    ours, peer = (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        for command in ([sys.executable, *launcher, sys.executable, *program], [sys.executable, *program])
    )
    with ours, peer:
        rounds = [(turn(ours), turn(peer)) for _ in range(asked.rounds + 2)][2:]
    times = {
        engine: [1e3 * pair[side][0] / asked.tokens for pair in rounds]
        for side, engine in enumerate(("clinfer", "onnxruntime"))
    }
    ours_ms, peer_ms = map(statistics.median, times.values())
    agree = all(mine[1] == theirs[1] for mine, theirs in rounds)
    print(f"{ours_ms:.2f} ms a token against {peer_ms:.2f}: {ours_ms / peer_ms:.2f}. Tokens agree: {agree}")
    if asked.json:
        record = {
            "model": MODEL,
            "device": select_device(asked.device).name,
            "versions": {name: metadata.version(name) for name in ("clinfer", "onnxruntime", "optimum-onnx")},
            "tokens": asked.tokens,
            "ms_a_token": times,
            "tokens_agree": agree,
        }
        asked.json.write_text(json.dumps(record, indent=1) + "\n")
    return int(not agree)


if __name__ == "__main__":
    sys.exit(main())
