import itertools
import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import tokenizers

import clinfer
from clinfer.generation import Decoder, Sampling, TextModel
from clinfer.generation.transcript import Transcript
from clinfer.generation.vocabulary import load_vocabulary
from tests.compiler.ops.models import normal, single
from tests.generation.models import TOKENS, WIDTH, byte_tokenizer, greedy_without_a_cache, tiny_decoder
from tests.models.hub import serving_hub


def pieces(vocabulary, tokens, after=(), stops=()):
    transcript = Transcript(vocabulary, stops, after)
    written = [transcript.add(token) for token in tokens if not transcript.stopped]
    return [piece for piece in (*written, transcript.finish()) if piece]


def as_chat(vocabulary, text):
    return vocabulary.tokenizer.decode(vocabulary.encode_chat([{"role": "user", "content": text}], 99))


@pytest.fixture
def folder(tmp_path):
    """Laid out as a published model is. Each token is one byte."""
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "onnx").mkdir()
    onnx.save(tiny_decoder(), tmp_path / "onnx/model.onnx")
    return tmp_path


def test_greedy_tokens_match_while_the_cache_stays_on_the_device(device):
    session = clinfer.InferenceSession(tiny_decoder(), device=device, fallback="error")
    stream = Decoder(session).tokens([5, 9, 200])
    first, before = next(stream), session.stats
    tokens = [first, *itertools.islice(stream, 40)]
    assert tokens == greedy_without_a_cache([5, 9, 200], 41) and len(set(tokens)) > 10
    assert session.stats.kernels_built == before.kernels_built
    assert session.stats.bytes_from_device - before.bytes_from_device < 40 * (4 * TOKENS + 64)


def test_an_export_that_takes_one_token_and_a_cache_switch_is_fed_so(cpu_device):
    model = tiny_decoder()
    for info in model.graph.input[:2]:
        info.type.tensor_type.shape.dim[1].dim_value = 1
    switch = onnx.helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    model.graph.input.append(switch)
    session = clinfer.InferenceSession(model, device=cpu_device)
    switches, run = [], session.run_on_device
    session.run_on_device = lambda names, feeds: switches.extend(feeds[switch.name]) or run(names, feeds)
    tokens = list(itertools.islice(Decoder(session).tokens([5, 9, 200]), 4))
    assert tokens == greedy_without_a_cache([5, 9, 200], 4)
    assert switches == [False] + [True] * 5


@pytest.mark.parametrize(
    "names", [("past_{}_0", "present_{}_0"), ("past_key_values.0.{}", "present_key_values_0_{}")]
)
def test_other_exporters_names_are_paired(cpu_device, names):
    model = tiny_decoder(*names)
    model.graph.output.reverse()
    tokens = Decoder(clinfer.InferenceSession(model, device=cpu_device)).tokens([5, 9])
    assert list(itertools.islice(tokens, 6)) == greedy_without_a_cache([5, 9], 6)


def test_a_heads_open_size_is_taken_from_the_config(folder, cpu_device):
    model = tiny_decoder()
    for info in model.graph.input[2:]:
        info.type.tensor_type.shape.dim[3].dim_param = "kv_cache_dim"
    onnx.save(model, path := folder / "onnx/model.onnx")
    with pytest.raises(clinfer.ClinferError, match=r"config\.json"):
        TextModel(path, device=cpu_device)
    config = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    completion = TextModel(path, device=cpu_device).complete("!#", max_tokens=5)
    assert "".join(completion) and completion.tokens == greedy_without_a_cache([0, 2], 5)


def test_a_continuation_keeps_the_space_before_its_first_word(tmp_path):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1}))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    vocabulary = load_vocabulary(str(tmp_path))
    assert ["".join(pieces(vocabulary, [1, 1], after)) for after in ([], [0])] == ["two two", " two two"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tokens_that_hold_a_byte_order_mark_stay_apart(tmp_path, encoding):
    words = {"using": 0, "\ufeffusing": 1, "\ufeff": 2}
    text = tokenizers.Tokenizer(tokenizers.models.WordLevel(words)).to_str()
    (tmp_path / "tokenizer.json").write_text(text, encoding)
    assert load_vocabulary(str(tmp_path)).tokenizer.get_vocab() == words


def test_a_template_has_the_helpers_that_transformers_gives_it(folder):
    template = (
        "{{ bos_token }}{{ strftime_now('%%') }}{{ tools is none }}"
        "{%- generation %}{{ messages[0].content | tojson }}{% endgeneration -%}"
    )
    listed = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": template}]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}), encoding="utf-16")
    (folder / "special_tokens_map.json").write_text('{"bos_token": "^"}')
    vocabulary = load_vocabulary(str(folder))
    assert as_chat(vocabulary, "<é>") == '^%True"<é>"'


def test_text_ends_at_a_stop_token_or_at_the_context_s_end(folder, cpu_device):
    expected = greedy_without_a_cache(load_vocabulary(str(folder)).encode("abc", 99), 9)
    last = max(map(expected.index, expected))
    for config, count in (
        ({"eos_token_id": [expected[last]]}, last),
        ({"n_positions": 7}, 4),
    ):
        (folder / "config.json").write_text(json.dumps(config))
        completion = TextModel(folder / "onnx/model.onnx", device=cpu_device).complete("abc")
        assert "".join(completion) and completion.tokens == expected[:count]
        assert completion.ended == ("eos_token_id" in config)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("config", {"eos_token_id": "#"}),
        ("config", {"eos_token_id": "2"}),
        ("generation_config", {"eos_token_id": ["#", 2.0]}),
        ("generation_config", {"eos_token": "#"}),
        ("generation_config", {"stop_strings": "#"}),
        ("tokenizer_config", {"eos_token": {"content": "#"}}),
    ],
)
def test_a_stop_token_may_be_given_as_text(folder, name, settings):
    (folder / f"{name}.json").write_text(json.dumps(settings))
    assert load_vocabulary(str(folder)).stops == {2}


def test_a_stop_that_is_neither_number_nor_text_is_refused(folder):
    (folder / "config.json").write_text('{"eos_token_id": 2.5}')
    with pytest.raises(clinfer.ClinferError, match=r"2\.5 as a stop token"):
        load_vocabulary(str(folder))


@pytest.mark.parametrize("key", ["eos_token_id", "stop_strings"])
def test_text_ends_before_a_stop_of_several_tokens(folder, cpu_device, key):
    (folder / "generation_config.json").write_text(json.dumps({key: ["END"]}))
    model = TextModel(folder / "onnx/model.onnx", device=cpu_device)
    for written, shown in ("an EEL, EEND of it", "an EEL, E"), ("an EN", "an EN"):
        model._scheduler.tokens = lambda _, text=written: iter(byte_tokenizer().encode(text).ids)
        completion = model.complete("abc")
        assert ("".join(completion), completion.ended) == (shown, shown != written)


@pytest.mark.parametrize("place", ["", "/onnx/model.onnx", "/other", "/other/model.onnx"])
def test_a_pull_requests_files_are_found_beside_the_model_or_at_the_top(monkeypatch, tmp_path, place):
    with serving_hub(monkeypatch, tmp_path) as files:
        for stop, folder in enumerate(["refs/pr/1", "refs/pr/1/other"]):
            files[f"{folder}/tokenizer.json"] = byte_tokenizer().to_str().encode()
            files[f"{folder}/config.json"] = json.dumps({"eos_token_id": stop}).encode()
        assert load_vocabulary(f"hf://owner/repo@refs/pr/1{place}").stops == {int("other" in place)}


@pytest.mark.parametrize("name", ["onnx/tokenizer.json", "generation_config.json", "chat_template.jinja"])
def test_a_model_does_not_run_without_a_file_that_the_hub_failed_to_give(monkeypatch, tmp_path, name):
    with serving_hub(monkeypatch, tmp_path) as files:
        files |= {"main/tokenizer.json": byte_tokenizer().to_str().encode(), f"main/{name}": 429}
        with pytest.raises(clinfer.ClinferError, match=f"{name}.*429"):
            load_vocabulary("hf://owner/repo/onnx/model.onnx")


def test_a_character_is_held_back_until_its_last_byte(folder):
    vocabulary = load_vocabulary(str(folder))
    assert pieces(vocabulary, vocabulary.encode("a€😀b", 99)) == ["a", "€", "😀", "b"]


def test_the_chat_template_wraps_the_prompt_as_text(folder):
    template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    settings = {"chat_template": template, "bos_token": {"content": "^"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    vocabulary = load_vocabulary(str(folder))
    assert as_chat(vocabulary, "{{ 1 }}") == "^[user]{{ 1 }}"


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json"])
def test_a_broken_file_is_named(folder, name):
    (folder / name).write_text("{")
    with pytest.raises(clinfer.ClinferError, match=name):
        load_vocabulary(str(folder))


def test_draws_follow_the_softmax_within_top_p():
    logits, generator = np.log(np.array([0.1, 0.5, 0.1, 0.3], np.float32)), np.random.default_rng(0)
    draws = [Sampling(temperature=1, top_p=0.7).pick(logits, generator) for _ in range(2000)]
    assert set(draws) == {1, 3} and draws.count(1) / 2000 == pytest.approx(5 / 8, abs=0.04)


def test_a_model_without_a_cache_is_refused(cpu_device):
    with pytest.raises(clinfer.ClinferError, match=r"input_ids.*past keys and values"):
        Decoder(clinfer.InferenceSession(single("Neg", normal(2)).model(), device=cpu_device))


def test_the_command_prints_one_json_object(folder):
    arguments = [
        "generate",
        str(folder / "onnx/model.onnx"),
        "abc",
        "--max-tokens=5",
        "--device=cpu",
        "--json",
    ]
    result = json.loads(subprocess.check_output([sys.executable, "-m", "clinfer", *arguments]))
    assert result["tokens"] == greedy_without_a_cache(load_vocabulary(str(folder)).encode("abc", 99), 5)
