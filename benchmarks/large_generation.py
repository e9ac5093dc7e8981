"""A 1.1B Llama with random weights on a CUDA GPU, beside PyTorch with a static cache under a CUDA graph.

All the forms are opened at once, each in its own process, and are then timed one after another.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import portable_record
from benchmarks.files import default_folder
from benchmarks.probes import empty_caches

SHORT, PROMPT, LONG, TOKENS, CHATS = 16, 2048, 6000, 128, 16
TEXT = np.random.default_rng(0).integers(3, 1000, LONG + 1).tolist()
CHECKED = (100, LONG)  # the scores after so many tokens, and after one more
MIN_COSINE = 0.999


@dataclass(frozen=True)
class Form:
    file: str
    portable: bool = False


FORMS = {
    "plain operators": Form("plain"),
    "GroupQueryAttention": Form("built"),
    "GroupQueryAttention, 4 bits": Form("built-q4"),
    "plain operators, portable": Form("plain", portable=True),
    "GroupQueryAttention, portable": Form("built", portable=True),
}


def _network(file: str, layers: int, device: str) -> Any:
    import torch

    from benchmarks import built_llama, language_model

    with torch.device(device):
        network = language_model.load(trained=False, **language_model.LARGE | {"num_hidden_layers": layers})
    for weights in network.requires_grad_(False).parameters():
        weights.data = weights.data.half()
    if file.endswith("q4"):
        built_llama.round_to_4_bits(network)
    return network


def export(file: str, folder: Path, layers: int, device: str) -> None:
    """With PyTorch's scores for the text, and a tokenizer for the server."""
    import tokenizers
    import torch

    from benchmarks import built_llama, language_model

    if (folder / "scores.npy").exists():
        return
    network = _network(file, layers, device)
    if file == "plain":
        language_model.export(network, folder / "model.onnx", with_tokenizer=False)
    else:
        built_llama.export(network, folder / "model.onnx")
    words = {f"t{token}": token for token in range(network.config.vocab_size)}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0")).save(str(folder / "tokenizer.json"))
    rows = [place for count in CHECKED for place in (count - 1, count)]
    states = network.float().model(torch.tensor([TEXT], device=device)).last_hidden_state[0, rows]
    np.save(folder / "scores.npy", network.lm_head(states).cpu().numpy())


def _median_seconds(call: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


class Ours:
    def __init__(self, form: Form, folder: Path, device_name: str) -> None:
        from clinfer.engine.session import UnbuiltSession
        from clinfer.engine.trial.run import after_trial
        from clinfer.generation.paging import open_stepper
        from clinfer.generation.scheduler import Scheduler

        device: Any = device_name
        if form.portable:
            device = (whole := after_trial(device_name)).restricted(portable_record(whole.capabilities))
        self.folder, self.session = (
            folder,
            UnbuiltSession(folder / "model.onnx", device=device, precision="fp16"),
        )
        self.model = open_stepper(self.session)
        self.scheduler = Scheduler(self.model)
        self.generate([SHORT], 1)
        self.weight_bytes = self.session.stats.bytes_to_device

    def generate(self, lengths: list[int], count: int) -> float:
        """Tokens a second, from when every chat has its first."""
        from clinfer.generation.scheduler import Request

        chats = [self.scheduler.submit(Request(tuple(TEXT[:length]), count)) for length in lengths]
        next(self.scheduler.tokens(chats[-1]))
        began, before = time.perf_counter(), sum(len(chat.tokens) for chat in chats)
        total = sum(len([*self.scheduler.tokens(chat)]) for chat in chats)
        return (total - before) / (time.perf_counter() - began)

    def cosine(self) -> float:
        from clinfer.generation.stepping import Part

        scores = []
        for count in CHECKED:
            cache = self.model.empty
            for start in (*range(0, count, PROMPT), count):
                flight = self.model.start(
                    [Part(cache, TEXT[start : min(start + PROMPT, count)] or [TEXT[count]])]
                )
                (cache,) = flight.caches
                scores += [flight.on_device[1].numpy()[0]] * (cache.length >= count)
        expected = np.load(self.folder / "scores.npy")
        return float(
            min(
                (ours @ theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs)
                for ours, theirs in zip(scores, expected, strict=True)
            )
        )

    def measure(self) -> dict[str, Any]:
        rates = {
            name: statistics.median(self.generate(lengths, TOKENS) for _ in range(3))
            for name, lengths in {"short": [SHORT], "long": [LONG]}.items()
        }
        prompts = {
            f"prompt_{length}_ms": 1e3 * _median_seconds(lambda length=length: self.generate([length], 1))
            for length in (PROMPT, LONG)
        }
        memory = {"weight_bytes": self.weight_bytes, "device_bytes": self.session.stats.device_bytes}
        return rates | prompts | memory | {"cosine": self.cosine()}


class Peer:
    def __init__(self, layers: int, device: str) -> None:
        self.network = _network("plain", layers, device)

    def _stepper(self, room: int) -> Callable[[], None]:
        """One token under a CUDA graph, with a cache of so many positions."""
        import torch

        from benchmarks.built_llama import angles_of

        network, config = self.network, self.network.config
        token, place = (torch.tensor([value], device=network.device) for value in (5, room - 1))
        shape = len(network.model.layers), 2, 1, config.num_key_value_heads, room, config.head_dim
        cache, (cosines, sines) = (
            torch.randn(shape, dtype=torch.half, device=network.device),
            angles_of(network),
        )
        places = torch.arange(room, device=network.device)[None]

        def step() -> None:
            x, seen, cosine, sine = (
                network.model.embed_tokens(token),
                places <= place,
                cosines[place],
                sines[place],
            )
            for layer, (keys, values) in zip(network.model.layers, cache, strict=True):
                own, y = layer.self_attn, layer.input_layernorm(x)
                query, key, value = (
                    part(y).view(1, -1, 1, config.head_dim) for part in (own.q_proj, own.k_proj, own.v_proj)
                )
                query, key = (
                    part * cosine + torch.cat([-part.chunk(2, 3)[1], part.chunk(2, 3)[0]], 3) * sine
                    for part in (query, key)
                )
                keys.index_copy_(2, place, key), values.index_copy_(2, place, value)
                grouped = query.view(1, keys.shape[1], -1, config.head_dim)
                x = x + own.o_proj(
                    torch.nn.functional.scaled_dot_product_attention(grouped, keys, values, seen).reshape(
                        1, -1
                    )
                )
                x = x + layer.mlp(layer.post_attention_layernorm(x))
            token.copy_(network.lm_head(network.model.norm(x)).argmax(1))

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        self._held = step
        return graph.replay

    def measure(self) -> dict[str, Any]:
        import torch

        def seconds(call: Callable[[], object], count: int) -> float:
            return _median_seconds(lambda: ([call() for _ in range(count)], torch.cuda.synchronize())) / count

        found = {
            name: 1 / seconds(self._stepper(length + TOKENS), 32)
            for name, length in {"short": SHORT, "long": LONG}.items()
        }
        for length in (PROMPT, LONG):
            ids = torch.tensor([TEXT[:length]], device="cuda")
            found[f"prompt_{length}_ms"] = 1e3 * seconds(
                lambda ids=ids: self.network(ids, logits_to_keep=1).logits, 1
            )
        source, target = torch.randn(2, 1 << 28, device="cuda")
        return found | {
            "copy_rate": 2 * source.nbytes / seconds(lambda: target.copy_(source), 10),
            "name": torch.cuda.get_device_name(),
        }


def through_the_server(folder: Path, device: str) -> dict[str, float]:
    """Tokens a second, prompts included, for one chat and for many of different lengths at once."""
    from benchmarks.serving import server

    with server(folder, argparse.Namespace(device=device, precision="fp16")) as (port, _, _):
        address = f"http://127.0.0.1:{port}"

        def chat(length: int) -> int:
            asked = {
                "model": folder.name,
                "prompt": TEXT[:length],
                "max_tokens": 2 * TOKENS,
                "temperature": 0,
            }
            request = urllib.request.Request(
                f"{address}/v1/completions", json.dumps(asked).encode(), {"Content-Type": "application/json"}
            )
            with urllib.request.urlopen(request, timeout=120) as answer:
                return json.load(answer)["usage"]["completion_tokens"]

        def rate(lengths: list[int]) -> float:
            began = time.perf_counter()
            with ThreadPoolExecutor(len(lengths)) as pool:
                return sum(pool.map(chat, lengths)) / (time.perf_counter() - began)

        loads = {"one": [SHORT], "many": [SHORT + 32 * number for number in range(CHATS)]}
        return {name: statistics.median(rate(lengths) for _ in range(3)) for name, lengths in loads.items()}


_opened: Any = None


def _open(kind: type, *arguments: object) -> None:
    global _opened
    _opened = kind(*arguments)


def _first_token_seconds(form: Form, folder: Path, device: str) -> float:
    """From opening the model, with empty caches."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ |= empty_caches(Path(caches))
        began = time.perf_counter()
        Ours(form, folder, device)
        return time.perf_counter() - began


def _measure() -> dict[str, Any]:
    return _opened.measure()


def render(results: dict[str, Any]) -> str:
    peer = results["PyTorch"]
    lines = [
        f"{peer['name']}, which copies {peer['copy_rate'] / 1e12:.2f} TB/s\n",
        f"| | tokens a second | of bandwidth | after {LONG:,} | prompt of {PROMPT:,}, ms | of {LONG:,} "
        "| GB held | cosine |",
        "|---|" + "--:|" * 7,
    ]
    table = 2 * 32000 * 2048  # the embeddings, of which a token reads one row
    for name, row in [*results["forms"].items(), ("PyTorch", peer)]:
        read = (
            row.get("weight_bytes", results["forms"].get("GroupQueryAttention", {}).get("weight_bytes", 0))
            - table
        )
        cells = [
            f"{row['short']:,.0f}",
            f"{read * row['short'] / peer['copy_rate']:.0%}",
            f"{row['long']:,.0f} ({row['long'] / row['short']:.0%})",
            *(f"{row[f'prompt_{length}_ms']:.1f}" for length in (PROMPT, LONG)),
            *([f"{row['device_bytes'] / 1e9:.2f}", f"{row['cosine']:.5f}"] if "cosine" in row else ["", ""]),
        ]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    for name, rates in results["server"].items():
        lines.append(
            f"\n{name}, served: {rates['one']:,.0f} tokens a second for one chat, "
            f"{rates['many']:,.0f} for {CHATS}. A cold start's first token takes "
            f"{results['cold'][name]['first_token_seconds']:.1f} s."
        )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_generation", description=__doc__)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=[*FORMS], metavar="FORM")
    parser.add_argument("--served", nargs="*", choices=["plain", "built"], default=["built"])
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--folder", type=Path, default=default_folder(), help="of models")
    parser.add_argument("--json", type=Path, metavar="FILE")
    asked, began = parser.parse_args(), time.monotonic()
    pools = {name: ProcessPoolExecutor(1, get_context("spawn")) for name in ("PyTorch", *asked.forms)}
    folders = {
        FORMS[name].file: asked.folder / f"llama-{asked.layers}-{FORMS[name].file}" for name in asked.forms
    }

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {text}", file=sys.stderr)

    def prepare(name: str) -> None:
        form = FORMS[name]
        exports[form.file].result()
        say(f"opening {name}")
        pools[name].submit(_open, Ours, form, folders[form.file], asked.device).result()

    with (
        ProcessPoolExecutor(len(folders), get_context("spawn")) as exporters,
        ThreadPoolExecutor(len(pools)) as threads,
    ):
        exports = {
            file: exporters.submit(export, file, folder, asked.layers, "cuda")
            for file, folder in folders.items()
        }
        peer = pools["PyTorch"].submit(_open, Peer, asked.layers, "cuda")
        [*threads.map(prepare, asked.forms)], peer.result()
    results: dict[str, Any] = {"version": 1, "forms": {}, "server": {}, "cold": {}}

    def note(table: dict[str, Any], name: str, figures: dict[str, Any]) -> None:
        table[name] = figures
        say(f"{name}: {figures}")
        if asked.json:
            asked.json.write_text(json.dumps(results, indent=1))

    for name, pool in pools.items():
        note(results if name == "PyTorch" else results["forms"], name, pool.submit(_measure).result())
    for pool in pools.values():
        pool.shutdown()
    for file in set(asked.served) & set(folders):
        note(results["server"], file, through_the_server(folders[file], asked.device))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            cold = pool.submit(_first_token_seconds, Form(file), folders[file], asked.device).result()
        note(results["cold"], file, {"first_token_seconds": cold})
    print(render(results))
    return int(not all(row["cosine"] >= MIN_COSINE for row in results["forms"].values()))


if __name__ == "__main__":
    sys.exit(main())
