"""A language model and a tokenizer that are small enough to make in a test."""

import json

import numpy as np
import onnx
import tokenizers

from tests.compiler.ops.models import Fixed, Graph, normal, on_onnx_runtime
from tests.small_models import parse_model

WIDTH, TOKENS = 16, 256
PARTS = "key", "value"
PASTS = [f"past_key_values.0.{part}" for part in PARTS]
END, TOKEN_BYTES = "<end>", 4 * WIDTH
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}assistant:"


def tiny_decoder(past="past_key_values.0.{}", present="present.0.{}", *, context=99):
    """It reads the token after the bytes too, and never writes it."""
    graph = Graph(opset=23)
    ids, positions = (graph.input(np.array([[0]]), [1, "fresh"]) for _ in range(2))
    pasts = [graph.input(normal(1), [1, 1, "past", WIDTH // 2]) for _ in PASTS]
    x = graph.add("Gather", Fixed(normal(TOKENS + 1, WIDTH)), ids)
    x = graph.add("Add", x, graph.add("Gather", Fixed(normal(context, WIDTH)), positions))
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
    for info in model.graph.output:
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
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


def chat_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([END])
    return tokenizer


def save_chat_model(folder, context=999):
    """Laid out as the model builder does it."""
    folder.mkdir(exist_ok=True)
    onnx.save(tiny_decoder(context=context), folder / "built.onnx")
    chat_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    model = {"context_length": context, "eos_token_id": TOKENS, "decoder": {"filename": "built.onnx"}}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    return folder


def chat_prompt(messages):
    text = "".join(f"{one['role']}:{one['content']}{END}" for one in messages)
    return chat_tokenizer().encode(f"{text}assistant:").ids


def greedy_without_a_cache(prompt, count, context=99):
    tokens, empty = list(prompt), dict.fromkeys(PASTS, normal(1, 1, 0, WIDTH // 2))
    model = tiny_decoder(context=context)
    for _ in range(count):
        feeds = {"input_ids": np.array([tokens]), "position_ids": np.arange(len(tokens))[None]}
        tokens.append(int(on_onnx_runtime(model, feeds | empty)[0][0, -1].argmax()))
    return tokens[len(prompt) :]


def save_encoder(folder, pooling):
    """A token's vector is its row of the table, which is returned, plus the sum of the text's rows."""
    nodes = """rows = Gather(Table, input_ids) weights = Cast<to = 1>(attention_mask)
    one = Constant<value_ints = [1]>() wide = Unsqueeze(weights, one) total = MatMul(wide, rows)
    last_hidden_state = Add(rows, total)"""
    inputs = f"int64[n, length] input_ids, int64[n, length] attention_mask, float[{TOKENS}, 4] Table"
    model = parse_model(inputs, nodes, "float[n, length, 4] last_hidden_state")
    (folder / "onnx").mkdir(parents=True)
    onnx.save(model, folder / "onnx/model.onnx")
    save_pooling(folder, pooling, "Normalize")
    (table,) = model.graph.initializer
    return onnx.numpy_helper.to_array(table)


def save_pooling(folder, pooling, *later_steps):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    kinds = enumerate(["Transformer", "Pooling", *later_steps])
    steps = [{"type": f"sentence_transformers.models.{kind}", "path": f"{at}_{kind}"} for at, kind in kinds]
    (folder / "modules.json").write_text(json.dumps(steps))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 40}')
