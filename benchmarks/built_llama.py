"""A Llama's weights in the graph that ONNX Runtime's model builder writes, as halves or in 4 bits."""

from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

BLOCK = 32


def round_to_4_bits(network) -> None:
    """In place, so that PyTorch computes what the file says. Each layer keeps its codes and scales."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            blocks = layer.weight.data.unflatten(1, (-1, BLOCK))
            layer.scales = blocks.abs().amax(2, keepdim=True) / 7
            steps = (blocks / layer.scales).round()
            layer.codes = (steps[..., ::2] + 8 + 16 * (steps[..., 1::2] + 8)).to(torch.uint8)
            layer.weight.data = (steps * layer.scales).flatten(1)


def angles_of(network) -> list[torch.Tensor]:
    """The cosines and sines of every position."""
    positions = torch.arange(network.config.max_position_embeddings, device=network.device)[None]
    return [table[0] for table in network.model.rotary_emb(network.lm_head.weight, positions)]


class _Graph:
    def __init__(self, data) -> None:
        self.nodes, self.weights, self._data = [], [], data

    def add(self, operator: str, *inputs, outputs=("",), domain: str = "", **attributes):
        name = f"{operator}{len(self.nodes)}"
        results = [result or f"{name}.{number}" for number, result in enumerate(outputs)]
        names = [item if isinstance(item, str) else self.store(item) for item in inputs]
        self.nodes.append(helper.make_node(operator, names, results, name, domain=domain, **attributes))
        return results[0] if len(results) == 1 else results

    def store(self, values) -> str:
        array, name = np.ascontiguousarray(torch.as_tensor(values).cpu()), f"weights{len(self.weights)}"
        if array.size < 64:
            self.weights.append(onnx.numpy_helper.from_array(array, name))
            return name
        tensor = TensorProto(
            name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": Path(self._data.name).name, "offset": self._data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._data.write(array.data)
        self.weights.append(tensor)
        return name

    def linear(self, x: str, *layers, name: str = "") -> str:
        weights = torch.cat([layer.weight for layer in layers])
        if not hasattr(layers[0], "codes"):
            return self.add("MatMul", x, weights.T.contiguous(), outputs=[name])
        codes, scales = (
            torch.cat([getattr(layer, part) for layer in layers]) for part in ("codes", "scales")
        )
        sizes = {"N": weights.shape[0], "K": weights.shape[1], "bits": 4, "block_size": BLOCK}
        return self.add(
            "MatMulNBits", x, codes, scales.flatten(), outputs=[name], domain="com.microsoft", **sizes
        )


@torch.no_grad()
def export(network, path: Path) -> None:
    config, layers = network.config, network.model.layers
    heads = {"num_heads": config.num_attention_heads, "kv_num_heads": config.num_key_value_heads}
    parts = [[f"{number}.key", f"{number}.value"] for number in range(len(layers))]
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.data", "wb") as data:
        graph = _Graph(data)
        add = graph.add

        def normed(x: str, added: str, norm) -> tuple[str, str]:
            results = add(
                "SkipSimplifiedLayerNormalization", x, added, norm.weight,
                outputs=[""] * 4, domain="com.microsoft", epsilon=config.rms_norm_eps,
            )  # fmt: skip
            graph.nodes[-1].output[1:3] = "", ""
            return results[0], results[3]

        last = add("Cast", add("Sub", add("ReduceSum", "attention_mask", [1]), [1]), to=TensorProto.INT32)
        total = add("Cast", add("Gather", add("Shape", "attention_mask"), [1]), to=TensorProto.INT32)
        angles = [graph.store(table[:, : config.head_dim // 2]) for table in angles_of(network)]
        x = add("Gather", network.model.embed_tokens.weight, "input_ids")
        y = add(
            "SimplifiedLayerNormalization", x, layers[0].input_layernorm.weight, epsilon=config.rms_norm_eps
        )
        norms = [*(layer.input_layernorm for layer in layers[1:]), network.model.norm]
        for layer, own, next_norm in zip(layers, parts, norms, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            packed = graph.linear(y, attention.q_proj, attention.k_proj, attention.v_proj)
            attended, *_ = add(
                "GroupQueryAttention", packed, "", "", *(f"past_key_values.{part}" for part in own),
                last, total, *angles, outputs=["", *(f"present.{part}" for part in own)],
                domain="com.microsoft", do_rotary=1, **heads,
            )  # fmt: skip
            y, x = normed(x, graph.linear(attended, attention.o_proj), layer.post_attention_layernorm)
            gate = graph.linear(y, mlp.gate_proj)
            gated = add("Mul", add("Mul", gate, add("Sigmoid", gate)), graph.linear(y, mlp.up_proj))
            y, x = normed(x, graph.linear(gated, mlp.down_proj), next_norm)
        graph.linear(y, network.lm_head, name="logits")

    declare, real = (
        helper.make_tensor_value_info,
        helper.np_dtype_to_tensor_dtype(network.lm_head.weight[0, :1].cpu().numpy().dtype),
    )
    caches = [
        [
            declare(f"{name}.{part}", real, ["batch", heads["kv_num_heads"], length, config.head_dim])
            for own in parts
            for part in own
        ]
        for name, length in (("past_key_values", "past"), ("present", "total"))
    ]
    inputs = [
        declare(name, TensorProto.INT64, ["batch", length])
        for name, length in (("input_ids", "fresh"), ("attention_mask", "total"))
    ]
    logits = declare("logits", real, ["batch", "fresh", config.vocab_size])
    whole = helper.make_graph(
        graph.nodes, "llama", [*inputs, *caches[0]], [logits, *caches[1]], graph.weights
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(whole, opset_imports=opsets, ir_version=10), path)
