"""SmolLM2 in four bits, from ONNX Runtime's model builder, with real text to feed it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import samples
from benchmarks.catalog import CHAT_MODEL, Feeds

PAST = 128  # tokens before the step
_TOKENS = 8192
_PROVIDERS = {"q4": "cpu", "q4f16": "webgpu"}


def run_builder(precision: str, provider: str, folder: Path, name: str = "model.onnx") -> None:
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", CHAT_MODEL, "-p", precision]
    command += ["-e", provider, "-o", str(folder), "-c", str(folder / "cache")]
    subprocess.run([*command, "--extra_options", "hf_token=false", f"filename={name}"], check=True)


def build(scheme: str, path: Path) -> None:
    """Writes the model, and beside it the tokens of a text and the cache of their beginning."""
    from tokenizers import Tokenizer

    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        run_builder("int4", _PROVIDERS[scheme], Path(scratch), path.name)
        for file in Path(scratch).glob(path.name + "*"):
            file.replace(path.parent / file.name)
        tokenizer = Tokenizer.from_file(str(Path(scratch, "tokenizer.json")))
    tokens = np.array([tokenizer.encode("\n\n".join(samples.paragraphs())).ids[:_TOKENS]])
    _save_context(path, tokens)


def _save_context(path: Path, tokens: np.ndarray) -> None:
    from benchmarks.references import unrounded_session

    session = unrounded_session(path)
    empty = {
        port.name: np.zeros((1, port.shape[1], 0, 64), np.float16 if "16" in port.type else np.float32)
        for port in session.get_inputs()
        if port.name.startswith("past")
    }
    presents = [name.replace("past_key_values", "present") for name in empty]
    cache = session.run(presents, _with_tokens(tokens[:, :PAST], 0) | empty)
    np.savez(path.with_suffix(".npz"), tokens=tokens, **dict(zip(empty, cache, strict=True)))


def feeds(path: Path, length: int, start: int = 0) -> Feeds:
    """A length of 1 is a step after `PAST` tokens. Any other is a prompt, from `start` in the text."""
    cache = dict(np.load(path.with_suffix(".npz")))
    past = PAST if length == 1 else 0
    tokens = cache.pop("tokens")[:, start + past : start + past + length]
    return _with_tokens(tokens, past) | {name: part[:, :, :past].copy() for name, part in cache.items()}


def _with_tokens(tokens: np.ndarray, past: int) -> Feeds:
    return {"input_ids": tokens, "attention_mask": np.ones((1, past + tokens.shape[1]), np.int64)}
