"""What trained, quantised models lose on real data, on clinfer and on ONNX Runtime.

The images are crops of scikit-image's photographs, and the text is Python's language reference. The exit
status is 1 if clinfer misses a bound.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import catalog, chat_files, samples
from benchmarks.catalog import MODELS, Case, Feeds
from benchmarks.files import default_folder, is_trained, make_file, model_path
from benchmarks.harness import DYNAMIC_COSINE_MARGIN, MIN_CHAT_COSINE
from benchmarks.references import onnxruntime_session, unrounded_session
from clinfer.engine.session import WarmSession

_PASSAGE = 128  # tokens


@dataclass(frozen=True)
class Figure:
    measure: str
    ours: float
    theirs: float
    bound: str
    met: bool


def first_outputs(session: Any, batches: list[Feeds]) -> np.ndarray:
    name = session.get_outputs()[0].name
    return np.concatenate([session.run([name], feeds)[0] for feeds in batches])


def cosines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    left, right = left.astype(np.float32, copy=False), right.astype(np.float32, copy=False)
    return (left * right).sum(-1) / (np.linalg.norm(left, axis=-1) * np.linalg.norm(right, axis=-1))


def perplexity(logits: np.ndarray, tokens: np.ndarray) -> float:
    """Of each passage's tokens but its first."""
    losses = []
    for scores, passage in zip(logits, tokens, strict=True):
        shifted = scores[:-1].astype(np.float32) - scores[:-1].max(-1, keepdims=True)
        losses.append(np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(shifted)), passage[1:]])
    return float(np.exp(np.mean(losses)))


def classifier(sessions: list[Any], count: int) -> Iterator[Figure]:
    images = [{"pixel_values": image[None]} for image in samples.crops(np.random.default_rng(2), count, 224)]
    ours, theirs, truth = (first_outputs(session, images).argmax(1) for session in sessions)
    # Where only one side agrees with the float model, rounding alone would favour each equally often.
    lost, won = ((theirs == truth) & (ours != truth)).sum(), ((ours == truth) & (theirs != truth)).sum()
    yield Figure(
        f"top-1 as the float model's, of {count} crops ({np.mean(ours == theirs):.1%} alike)",
        np.mean(ours == truth),
        np.mean(theirs == truth),
        "no lower, within two standard errors",
        lost - won <= 2 * np.sqrt(lost + won),
    )


def encoder(sessions: list[Any], count: int) -> Iterator[Figure]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    repository = "/".join(MODELS["minilm"].address.removeprefix("hf://").split("/")[:2])
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    texts = [np.array([tokenizer.encode(text).ids]) for text in samples.paragraphs()[:count]]
    batches = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        for ids in texts
    ]
    *quantised, truth = (
        np.concatenate([session.run(None, feeds)[0].mean(1) for feeds in batches]) for session in sessions
    )
    ours, theirs = (float(cosines(embeddings, truth).mean()) for embeddings in quantised)
    measure = f"mean cosine to the float embedding, of {len(texts)} paragraphs"
    margin = DYNAMIC_COSINE_MARGIN
    yield Figure(measure, ours, theirs, f"within {margin}", abs(ours - theirs) <= margin)


def chat_model(sessions: list[Any], path: Path, passages: int) -> Iterator[Figure]:
    prompts = [chat_files.feeds(path, _PASSAGE, index * _PASSAGE) for index in range(passages)]
    tokens = np.concatenate([feeds["input_ids"] for feeds in prompts])
    *rounded, truth = (first_outputs(session, prompts) for session in sessions)
    unrounded = perplexity(truth, tokens)
    ours, theirs = (perplexity(logits, tokens) for logits in rounded)
    bound = f"within 1% of the unrounded {unrounded:.3f}"
    yield Figure(
        f"perplexity of {tokens.size} tokens", ours, theirs, bound, abs(ours / unrounded - 1) <= 0.01
    )
    ours, theirs = (float(cosines(logits, truth).mean()) for logits in rounded)
    bound = f"at least {MIN_CHAT_COSINE}"
    yield Figure("mean cosine to a token's unrounded logits", ours, theirs, bound, ours >= MIN_CHAT_COSINE)


def _file(case: Case, folder: Path) -> Path:
    if case.source:
        _file(case.source, folder)
    path = model_path(case, folder)
    if not path.exists():
        make_file(case, folder, offline=False)
    if not is_trained(path):
        sys.exit(f"{path} has random weights. Delete it, or give another --folder.")
    return path


def figures(case: Case, asked: argparse.Namespace) -> Iterator[Figure]:
    path = _file(case, asked.folder)
    sessions = [
        WarmSession(path, device=asked.device, precision=asked.precision, fallback="error"),
        onnxruntime_session(path),
        onnxruntime_session(model_path(case.source, asked.folder))
        if case.source
        else unrounded_session(path),
    ]
    if case.scheme in ("qdq", "qoperator"):
        return classifier(sessions, asked.samples)
    if case.scheme == "dynamic":
        return encoder(sessions, asked.samples)
    return chat_model(sessions, path, asked.passages)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=catalog.QUANTISED_CPU, default=catalog.QUANTISED_CPU)
    add("--device", default="auto")
    add("--precision")
    add("--samples", type=int, default=200, help="crops, and paragraphs")
    add("--passages", type=int, default=8, help=f"of {_PASSAGE} tokens, up to 64")
    add("--folder", type=Path, default=default_folder(), help="of models")
    asked = parser.parse_args()
    print("| model | measure | clinfer | ONNX Runtime | bound | |\n|---|---|--:|--:|---|---|")
    all_met = True
    for model in asked.models:
        for figure in figures(Case(model), asked):
            all_met &= figure.met
            cells = [model, figure.measure, f"{figure.ours:.4f}", f"{figure.theirs:.4f}", figure.bound]
            print("|", " | ".join([*cells, "met" if figure.met else "MISSED"]), "|", flush=True)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
