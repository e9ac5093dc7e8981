"""Llamas, exported with past keys and values in plain operators, under the names that Optimum gives them."""

import shutil
import warnings
from pathlib import Path

import torch
import transformers

from benchmarks.catalog import CHAT_MODEL

_BESIDE = ("tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json")
_SIZES = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
LARGE = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "max_position_embeddings": 8192,
}


def load(*, trained: bool, **sizes):
    if trained:
        return transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32).eval()
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_SIZES | sizes)).eval()


class _WithPast(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
            cache.layers[layer].keys, cache.layers[layer].values = past[2 * layer : 2 * layer + 2]
        rows = torch.arange(input_ids.shape[1], device=input_ids.device)[:, None] + past[0].shape[2]
        columns = torch.arange(attention_mask.shape[1], device=input_ids.device)
        seen = (columns <= rows) & (attention_mask[:, None, None] != 0)
        mask = torch.where(seen, 0.0, torch.finfo(past[0].dtype).min).to(past[0].dtype)
        result = self.network(
            input_ids, attention_mask=mask, position_ids=position_ids, past_key_values=cache
        )
        return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export(network, path: Path, *, with_tokenizer: bool) -> None:
    config = network.config
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    pasts, presents = [f"past_key_values.{part}" for part in parts], [f"present.{part}" for part in parts]
    tokens = torch.ones(2, 3, dtype=torch.int64, device=network.device)
    cache = [
        tokens.new_zeros(2, config.num_key_value_heads, 4, config.head_dim, dtype=network.dtype)
        for _ in parts
    ]
    axes = {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {0: "batch", 1: "total"}
    axes |= {name: {0: "batch", 2: "past"} for name in pasts}
    axes |= {name: {0: "batch", 2: "total"} for name in presents}
    path.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _WithPast(network).eval(),
            (tokens, tokens.new_ones(2, 7), tokens.cumsum(1) + 3, *cache),
            str(path),
            input_names=["input_ids", "attention_mask", "position_ids", *pasts],
            output_names=["logits", *presents],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    for name in _BESIDE if with_tokenizer else ():
        shutil.copyfile(transformers.utils.cached_file(CHAT_MODEL, name), path.parent / name)
