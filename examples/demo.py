"""Rank sentences against a question with MiniLM: python examples/demo.py ["question" "sentence"...]"""

import sys
import time
import warnings

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import clinfer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How can I make my neural network run faster?"
SENTENCES = [
    "The bakery on the corner opens at seven.",
    "Fusing layers and using half precision speeds up inference.",
    "Marathon runners train at altitude to get faster.",
    "A graphics card does many multiplications at once.",
    "Octopuses have three hearts.",
]


def embed(session: clinfer.InferenceSession, tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    """A unit vector for each text: the mean of its tokens' vectors."""
    encoded = tokenizer.encode_batch(texts)
    ids = np.array([item.ids for item in encoded], np.int64)
    mask = np.array([item.attention_mask for item in encoded], np.int64)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (tokens,) = session.run(None, inputs)
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(question: str = QUESTION, *sentences: str) -> None:
    texts = [question, *(sentences or SENTENCES)]
    print(f"Opening {REPOSITORY}. The first time, this downloads 90 MB and builds kernels.", flush=True)
    session = clinfer.InferenceSession(f"hf://{REPOSITORY}/onnx/model.onnx", fallback="error")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest text

    embed(session, tokenizer, texts)  # the first run also allocates memory
    started = time.perf_counter()
    vectors = embed(session, tokenizer, texts)
    seconds = time.perf_counter() - started

    print(f"\n{question}\n")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], texts[1:], strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")
    device = session.device
    print(f"\n{len(texts)} texts in {seconds * 1000:.1f} ms on {device.name} ({device.platform})")


if __name__ == "__main__":
    warnings.formatwarning = lambda message, *_: f"note: {message}\n"
    try:
        main(*sys.argv[1:])
    except clinfer.ClinferError as error:
        sys.exit(f"error: {error}")
