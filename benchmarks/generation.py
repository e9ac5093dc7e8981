"""SmolLM2's time for a token on a CPU, beside onnxruntime-genai. Each engine has its own process."""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import chat_files, samples
from benchmarks.files import default_folder

CONTEXTS = 20, 900
# Our folder and the peer's, which opens only the builder's.
FORMS = {
    "fp32, plain operators": ("plain", "fp32"),
    "fp32, GroupQueryAttention": ("fp32", "fp32"),
    "q4, GroupQueryAttention": ("int4", "int4"),
}
_NEVER_DRAWN = 16  # a special token, as the peer's stop: both sides are to go on past the end of an answer
_SETTLING_SECONDS = 0.3  # for the last engine's threads to stop spinning
_tokens_after: Callable[[list[int]], Iterator[int]]


def make(kind: str, folder: Path) -> None:
    if (folder / "model.onnx").exists():
        return
    if kind == "plain":
        from benchmarks import language_model

        language_model.export(language_model.load(trained=True), folder / "model.onnx", with_tokenizer=True)
    else:
        chat_files.run_builder(kind, "cpu", folder)


def open_ours(folder: Path, device: str) -> str:
    global _tokens_after
    from clinfer.engine.session import UnbuiltSession
    from clinfer.generation import Decoder
    from clinfer.generation.vocabulary import load_vocabulary

    session = UnbuiltSession(folder, device=device, fallback="error")
    _tokens_after = Decoder(session, load_vocabulary(str(folder), None).architecture.heads).tokens
    return f"{session.device.name} ({session.device.platform})"


def open_peer(folder: Path) -> str:
    global _tokens_after
    import onnxruntime_genai as genai

    from clinfer.host import usable_cores

    config = genai.Config(str(folder))
    threads = {"session_options": {"intra_op_num_threads": usable_cores()}}
    config.overlay(json.dumps({"model": {"decoder": threads, "eos_token_id": [_NEVER_DRAWN]}}))
    model = genai.Model(config)

    def tokens_after(prompt: list[int]) -> Iterator[int]:
        settings = genai.GeneratorParams(model)
        length = len(prompt) + 512
        settings.set_search_options(min_length=length, max_length=length, do_sample=False)
        generator = genai.Generator(model, settings)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    _tokens_after = tokens_after
    return f"onnxruntime-genai {genai.__version__}"


def take_turn(prompt: list[int], count: int) -> dict[str, Any]:
    began, stream = time.perf_counter(), _tokens_after(prompt)
    tokens, first = [next(stream)], time.perf_counter()
    tokens += itertools.islice(stream, count - 1)
    token_ms = 1e3 * (time.perf_counter() - first) / (len(tokens) - 1)
    time.sleep(_SETTLING_SECONDS)
    return {"tokens": tokens, "prompt_ms": 1e3 * (first - began), "token_ms": token_ms}


def compare(ours: Path, theirs: Path, asked: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from tokenizers import Tokenizer

    text = Tokenizer.from_file(str(theirs / "tokenizer.json")).encode("\n\n".join(samples.paragraphs())).ids
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as us,
        ProcessPoolExecutor(1, get_context("spawn")) as them,
    ):
        device, peer = (
            us.submit(open_ours, ours, asked.device).result(),
            them.submit(open_peer, theirs).result(),
        )
        for context in CONTEXTS:
            rounds = [
                [side.submit(take_turn, text[:context], asked.tokens).result() for side in (us, them)]
                for _ in range(asked.rounds)
            ]
            times = {
                key: [statistics.median(turn[key] for turn in turns) for turns in zip(*rounds, strict=True)]
                for key in ("token_ms", "prompt_ms")
            }
            our_tokens, their_tokens = (turn["tokens"] for turn in rounds[-1])
            same = len([*itertools.takewhile(bool, map(int.__eq__, our_tokens, their_tokens))])
            agreement = {"same_tokens": same, "of": len(their_tokens)}
            yield {"context": context, "device": device, "peer": peer} | times | agreement


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=[*FORMS], metavar="FORM")
    parser.add_argument("--folder", type=Path, default=default_folder(), help="of models")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    asked, rows = parser.parse_args(), []
    print("| | context | ms a token | peer | ÷ peer | prompt, ms | peer | same tokens |\n|---|" + "--:|" * 7)
    for form in asked.forms:
        folders = {kind: asked.folder / f"smollm2-{kind}" for kind in FORMS[form]}
        for kind, folder in folders.items():
            make(kind, folder)
        for row in compare(*(folders[kind] for kind in FORMS[form]), asked):
            rows.append({"form": form} | row)
            (ours, theirs), prompts = row["token_ms"], " | ".join(f"{ms:,.0f}" for ms in row["prompt_ms"])
            print(
                f"| {form} | {row['context']} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {prompts} "
                f"| {row['same_tokens']} of {row['of']} |",
                flush=True,
            )
    if asked.json:
        asked.json.write_text(json.dumps({"version": 1, "rows": rows}, indent=1))
    # In four bits the peer rounds its activations, and soon goes its own way.
    return int(any(row["same_tokens"] < row["of"] for row in rows if row["form"].startswith("fp32")))


if __name__ == "__main__":
    sys.exit(main())
