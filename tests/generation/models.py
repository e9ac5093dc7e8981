"""A language model and a tokenizer that are small enough to make in a test."""

import numpy as np
import tokenizers

from tests.compiler.ops.models import Fixed, Graph, normal

WIDTH, TOKENS = 16, 256
PARTS = "key", "value"
PASTS = [f"past_key_values.0.{part}" for part in PARTS]


def tiny_decoder(past="past_key_values.0.{}", present="present.0.{}"):
    graph = Graph(opset=23)
    ids, positions = (graph.input(np.array([[0]]), [1, "fresh"]) for _ in range(2))
    pasts = [graph.input(normal(1), [1, 1, "past", WIDTH // 2]) for _ in PASTS]
    x = graph.add("Gather", Fixed(normal(TOKENS, WIDTH)), ids)
    x = graph.add("Add", x, graph.add("Gather", Fixed(normal(99, WIDTH)), positions))
    cached = graph.add("Split", graph.add("Tanh", x), axis=2, num_outputs=2, outputs=2)
    heads = {"q_num_heads": 2, "kv_num_heads": 1, "is_causal": 1}
    attended, *presents = graph.add("Attention", x, *cached, None, *pasts, outputs=3, **heads)
    logits = graph.add(
        "MatMul", graph.add("Add", graph.add("Mul", attended, 4.0), x), Fixed(normal(WIDTH, TOKENS))
    )
    model = graph.model(logits, *presents)
    public = ["input_ids", "position_ids", *map(past.format, PARTS), "logits", *map(present.format, PARTS)]
    names = dict(zip([ids, positions, *pasts, logits, *presents], public, strict=True))
    for info in (*model.graph.input, *model.graph.output):
        info.name = names[info.name]
    for ends in (ends for node in model.graph.node for ends in (node.input, node.output)):
        ends[:] = [names.get(name, name) for name in ends]
    return model


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({char: at for at, char in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer
