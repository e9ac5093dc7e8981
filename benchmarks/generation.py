"""Tokens a second from SmolLM2, beside ONNX Runtime on the CPU and eager PyTorch on CUDA.

python -m benchmarks.generation [--device D] [--precision P] [--model FILE] [--random-weights] [--tokens N]
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import clinfer
from clinfer.generation import Decoder

_PROMPT = [1, 4093, 198, 19842, 549, 253, 986, 1977, 563, 253, 1590, 30, 2, 198, 1, 520, 9531, 198]


def onnx_runtime_tokens(path: Path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    pasts = [item for item in session.get_inputs() if item.name.startswith("past")]

    def tokens():
        cache = [np.zeros((1, item.shape[1], 0, item.shape[3]), np.float32) for item in pasts]
        fresh, seen = _PROMPT, 0
        while True:
            total = seen + len(fresh)
            feeds = {
                "input_ids": np.array([fresh]),
                "attention_mask": np.ones((1, total), np.int64),
                "position_ids": np.arange(seen, total)[None],
                **{item.name: part for item, part in zip(pasts, cache, strict=True)},
            }
            logits, *cache = session.run(None, feeds)
            fresh, seen = [int(logits[0, -1].argmax())], total
            yield fresh[0]

    return tokens


def torch_tokens(network, precision: str):
    import torch

    network = network.to("cuda", torch.float16 if precision == "fp16" else torch.float32)

    @torch.inference_mode()
    def tokens():
        fresh, cache = _PROMPT, None
        while True:
            result = network(torch.tensor([fresh], device="cuda"), past_key_values=cache, use_cache=True)
            fresh, cache = [int(result.logits[0, -1].argmax())], result.past_key_values
            yield fresh[0]

    return tokens


def timed(stream, count: int) -> tuple[list[int], float]:
    """The tokens, and how many came in a second after the first."""
    tokens, began = [next(stream)], time.perf_counter()
    tokens += itertools.islice(stream, count - 1)
    return tokens, (count - 1) / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--model", type=Path, help="where the export is, or is to be put")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _compare(asked, asked.model or Path(folder, "model.onnx"))


def _compare(asked: argparse.Namespace, path: Path) -> None:
    import torch

    from benchmarks import language_model

    trained = not asked.random_weights
    if not path.exists():
        language_model.export(language_model.load(trained=trained), path, with_tokenizer=trained)
    session = clinfer.InferenceSession(path, device=asked.device, precision=asked.precision, fallback="error")
    decoder = Decoder(session)
    contenders = {
        "ONNX Runtime, CPU, fp32": onnx_runtime_tokens(path),
        "clinfer": lambda: decoder.tokens(_PROMPT),
    }
    if torch.cuda.is_available():
        contenders["PyTorch, eager, CUDA"] = torch_tokens(
            language_model.load(trained=trained), asked.precision
        )
    next(decoder.tokens(_PROMPT))
    built = session.stats.kernels_built
    rounds = [
        {name: timed(start(), asked.tokens) for name, start in contenders.items()}
        for _ in range(asked.rounds)
    ]
    print(f"SmolLM2-135M, {asked.precision}, on {session.device.name} ({session.device.platform})")
    print("\n| | tokens a second | greedy tokens equal to ONNX Runtime's |\n|---|--:|--:|")
    expected = rounds[0]["ONNX Runtime, CPU, fp32"][0]
    for name, (tokens, _) in rounds[-1].items():
        same = int(np.cumprod(np.equal(tokens, expected)).sum())
        print(f"| {name} | {max(results[name][1] for results in rounds):.1f} | {same} |")
    print(f"\nKernels built after the first token: {session.stats.kernels_built - built}")
    sys.exit(asked.precision == "fp32" and rounds[-1]["clinfer"][0] != expected)


if __name__ == "__main__":
    main()
