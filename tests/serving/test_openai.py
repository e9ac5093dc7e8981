"""The real client against one server. The last test stops it."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.generation.models import (
    TOKEN_BYTES,
    byte_tokenizer,
    chat_prompt,
    greedy_without_a_cache,
    save_chat_model,
    save_encoder,
)
from tests.serving.running import frozen, running_server, wait_until
from tests.test_docs import blocks, page_named

CONTEXT = 780 * 64  # whole pages, and so many that a chat that fills them outlasts any test
MESSAGES = [{"role": "user", "content": "Which river is the longest?"}]
AUTHORISED = {"Authorization": "Bearer secret"}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
TOOL = {"type": "function", "function": {"name": "look"}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("text")


@pytest.fixture(scope="module")
def table(folder):
    return save_encoder(folder / "minilm", {"pooling_mode_mean_tokens": True})


@pytest.fixture(scope="module")
def server(folder, table):
    limits = ["--max-queue=3", "--max-request-mb=1", "--default-max-tokens=24", "--token=secret"]
    limits.append(f"--cache-mb={(CONTEXT + 1) * TOKEN_BYTES / 1e6}")
    with running_server(save_chat_model(folder / "smollm2", CONTEXT), folder / "minilm", *limits) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.status['http']}/v1", api_key="secret", max_retries=0) as opened:
        yield opened


@pytest.fixture(scope="module")
def greedy():
    return byte_tokenizer().decode(greedy_without_a_cache(chat_prompt(MESSAGES), 24, CONTEXT))


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def chat(client, **options):
    return client.chat.completions.create(
        **{"model": "smollm2", "messages": MESSAGES, "temperature": 0} | options
    )


def said(client, **options):
    return chat(client, **options).choices[0].message.content


def endless(client):
    """A stream that has begun, and holds the whole cache."""
    return chat(client, max_tokens=CONTEXT, stream=True)


def metric(server, name, **labels):
    return server.metric(name, "smollm2", AUTHORISED, **labels)


def test_models_are_listed(client):
    assert [model.id for model in client.models.list()] == ["smollm2", "minilm"]
    assert client.models.retrieve("minilm").object == "model"


def test_a_chat_is_answered_as_onnx_runtime_would_and_counted(server, client, greedy):
    names = (
        "prompt_tokens_total",
        "generated_tokens_total",
        "first_token_seconds_count",
        "tokens_per_second_count",
    )
    before, read = [metric(server, name) for name in names], len(chat_prompt(MESSAGES))
    answer = chat(client)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        greedy,
        "length",
    )
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (read, 24, read + 24)
    assert [metric(server, name) - was for name, was in zip(names, before, strict=True)] == [read, 24, 1, 1]


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_either_limit_holds(client, name):
    assert chat(client, **{name: 3}).usage.completion_tokens == 3


def test_a_stream_gives_the_same_text_in_whole_characters_and_then_its_usage(client):
    asked = {"max_tokens": 300, "temperature": 2, "seed": 1}
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **asked)
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == said(client, **asked) and any("\x7f" < char < "\ufffd" for char in text)
    assert chunks[0].choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens) == ([], 300)


def test_text_ends_before_a_stop(client, greedy):
    stop = greedy[7:10]
    (choice,) = chat(client, stop=stop, max_tokens=CONTEXT).choices
    assert (choice.message.content, choice.finish_reason) == (greedy[: greedy.index(stop)], "stop")
    with client.chat.completions.stream(
        model="smollm2", messages=MESSAGES, temperature=0, stop=["??", stop]
    ) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content


def test_a_completion_continues_text_or_tokens(client):
    prompt = byte_tokenizer().encode("Once").ids
    expected = byte_tokenizer().decode(greedy_without_a_cache(prompt, 16, CONTEXT))
    for given in ("Once", ["Once"], prompt, [prompt]):
        answer = client.completions.create(model="smollm2", prompt=given, temperature=0)
        assert openai.types.Completion.model_validate(answer.to_dict()).choices[0].text == expected
    chunks = client.completions.create(model="smollm2", prompt="Once", top_p=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_a_seed_gives_the_same_text_alone_and_in_company(client, pool, greedy):
    def drawn(seed):
        return said(client, temperature=2, top_p=0.95, seed=seed, max_tokens=100)

    alone = [drawn(seed) for seed in (1, 2, -3)]
    assert list(pool.map(drawn, (1, 2, -3))) == alone and len(set(alone)) == 3
    assert said(client, temperature=2, top_p=1e-6) == greedy


def test_only_the_same_client_reuses_a_conversations_cache(client):
    earlier = chat(client, user="ann").choices[0].message
    messages = [*MESSAGES, earlier.model_dump(), {"role": "user", "content": "Why?"}]
    other, same = (chat(client, messages=messages, user=user) for user in ("bob", "ann"))
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in (other, same)]
    assert cached == [0, len(chat_prompt(MESSAGES)) - len("assistant:")]
    assert other.choices == same.choices


def test_neutral_values_and_text_in_parts_change_nothing(client, greedy):
    neutral = {
        "n": 1,
        "frequency_penalty": 0.0,
        "presence_penalty": 0,
        "user": "ann",
        "tools": [],
        "stop": None,
    }
    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    assert said(client, messages=parts, logprobs=False, response_format={"type": "text"}, **neutral) == greedy


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"tools": [TOOL]}, "tools"),
        ({"n": 2}, "n"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"top_k": 5}, "top_k"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"seed": "1"}, "seed"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "messages[0]"),
        ({"messages": [{"role": "assistant", "tool_calls": [TOOL]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    ],
)
def test_what_a_chat_cannot_honour_is_refused_by_name(client, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(client, extra_body=body, stream=True)
    assert refusal.value.param.startswith(param) and f"'{param}'" in refusal.value.body["message"]
    assert refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    "options",
    [
        {"echo": True},
        {"logprobs": 0},
        {"suffix": "."},
        {"prompt": ["a", "b"]},
        {"prompt": ""},
        {"prompt": [999]},
    ],
)
def test_what_a_completion_cannot_honour_is_refused_by_name(client, options):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**{"model": "smollm2", "prompt": "a"} | options)
    assert [refusal.value.param] == list(options)


def test_errors_have_the_clients_form(server, client):
    def saying(length):
        return [{"role": "user", "content": "a" * length}]

    for ask, status, code in [
        (lambda: chat(client.with_options(api_key="wrong")), 401, "invalid_api_key"),
        (lambda: client.with_options(api_key="wrong").models.list(), 401, "invalid_api_key"),
        (lambda: chat(client, model="absent"), 404, "model_not_found"),
        (lambda: chat(client, messages=saying(CONTEXT)), 400, "context_length_exceeded"),
        (lambda: chat(client, model="minilm"), 400, None),
        (lambda: client.embeddings.create(model="smollm2", input="a"), 400, None),
        (lambda: client.embeddings.create(model="minilm", input="a" * 41), 400, "context_length_exceeded"),
        (
            lambda: client.embeddings.create(model="minilm", input="a", dimensions=2),
            400,
            "unsupported_parameter",
        ),
        (lambda: client.responses.create(model="smollm2", input="a"), 404, None),
    ]:
        with pytest.raises(openai.APIStatusError) as refusal:
            ask()
        assert (refusal.value.status_code, refusal.value.code) == (status, code)
    too_large = AUTHORISED | {"Content-Length": "2000000"}
    for body, headers, expected in [
        (b"{", AUTHORISED, 400),
        (b'"\xff"', AUTHORISED, 400),
        (None, AUTHORISED, 405),
        (b"", too_large, 413),
    ]:
        status, answer = server.request("/v1/completions", body, headers)
        assert status == expected and answer["error"]["message"]


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float", "dimensions": 4}])
def test_embeddings_are_pooled_without_their_padding(client, table, form):
    texts = ["a river", "a much longer text about rivers", "sea"]
    answer = client.embeddings.create(model="minilm", input=texts, **form)
    for number, (text, entry) in enumerate(zip(texts, answer.data, strict=True)):
        rows = table[byte_tokenizer().encode(text).ids]
        mean = rows.mean(0) + rows.sum(0)
        np.testing.assert_allclose(entry.embedding, mean / np.linalg.norm(mean), atol=1e-6)
        assert entry.index == number
    assert answer.usage.prompt_tokens == len("".join(texts))


def test_the_decoder_still_serves_tensors_beside_a_chat(server, client):
    ids = [
        {"name": name, "datatype": "INT64", "shape": [1, 1], "data": [0]}
        for name in ("input_ids", "position_ids")
    ]
    pasts = [
        {"name": f"past_key_values.0.{part}", "datatype": "FP32", "shape": [1, 1, 0, 8], "data": []}
        for part in ("key", "value")
    ]
    with endless(client):
        _, answer = server.request("/v2/models/smollm2/infer", {"inputs": ids + pasts}, AUTHORISED)
    assert [np.argmax(answer["outputs"][0]["data"])] == greedy_without_a_cache([0], 1, CONTEXT)


def test_a_full_cache_makes_chats_wait_or_get_429_until_a_client_leaves(server, client, pool, greedy):
    wait_until(lambda: not metric(server, "chats_running"))
    left = metric(server, "requests_total", status="499")
    with endless(client):
        waiting = [pool.submit(said, client) for _ in range(3)]
        wait_until(lambda: metric(server, "queue_length") == 3)
        with pytest.raises(openai.RateLimitError):
            chat(client)
        assert metric(server, "cache_bytes") == CONTEXT * TOKEN_BYTES
    assert [answer.result() for answer in waiting] == [greedy] * 3
    assert metric(server, "requests_total", status="499") == left + 1


def test_a_client_that_leaves_without_a_stream_stops_its_generation(server):
    before, connection = metric(server, "generated_tokens_total"), server.connect(server.http)
    body = json.dumps({"model": "smollm2", "messages": MESSAGES, "max_tokens": CONTEXT})
    connection.request("POST", "/v1/chat/completions", body, AUTHORISED)
    wait_until(lambda: metric(server, "generated_tokens_total") > before)
    connection.close()
    wait_until(lambda: metric(server, "cache_bytes") < CONTEXT * TOKEN_BYTES / 2)
    assert metric(server, "generated_tokens_total") - before < CONTEXT / 2


def test_the_manuals_example_runs(server, capsys):
    script = next(script for script in blocks(page_named("language-models"), "python") if "openai" in script)
    exec(script.replace("127.0.0.1:8000", server.http).replace('"unused"', '"secret"'), names := {})
    names["client"].close()
    assert capsys.readouterr().out and len(names["vectors"].data) == 2


def test_a_crash_is_an_error_in_the_stream_and_a_drain_finishes_what_waits(server, client, pool, greedy):
    (worker,) = server.worker_pids("smollm2")
    with endless(client) as stream, frozen(worker):
        late = pool.submit(
            lambda: [chunk.choices[0].delta.content or "" for chunk in chat(client, stream=True)]
        )
        wait_until(lambda: metric(server, "queue_length") == 1)
        server.process.terminate()
        wait_until(lambda: server.request("/v2/health/ready")[0] != 200)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            chat(client)
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(openai.APIError, match="crashed"):
            list(stream)
    assert "".join(late.result()) == greedy
    assert server.process.wait(60) == 0
