"""A decoder's own plans, against ONNX Runtime reading each whole text afresh."""

import functools
import os

import numpy as np
import pytest

import clinfer
from clinfer.engine.session import UnbuiltSession
from clinfer.generation.paging import PagingStepper, open_stepper
from clinfer.generation.sampling import Sampling
from clinfer.generation.scheduler import Request, Scheduler
from clinfer.generation.stepping import CopyingStepper, Part
from clinfer.runtime.decoding import MOST_CHATS, PAGE
from tests.generation.llamas import CONTEXT, LAYERS, SPELLINGS, TOKENS, greedy, llama, next_scores, text_of
from tests.small_models import assert_close

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}


@functools.cache
def stepper(spelling, device, precision="fp32"):
    model = open_stepper(UnbuiltSession(llama(spelling), device=device, precision=precision))
    assert isinstance(model, PagingStepper) and model.most_chats == MOST_CHATS
    return model


@pytest.fixture
def model(cpu_device):
    return stepper("built", cpu_device)


@pytest.fixture(
    params=[
        ("cpu", "plain", "fp32"),
        ("cpu", "built", "fp32"),
        ("portable", "built", "fp16"),
        pytest.param(("portable", "plain", "fp32"), marks=pytest.mark.slow),
        *(pytest.param(("nvidia", name, "fp16"), marks=pytest.mark.nvidia) for name in SPELLINGS),
    ],
    ids="-".join,
)
def any_model(request):
    family, spelling, precision = request.param
    return stepper(spelling, request.getfixturevalue(f"{family}_device"), precision), TOLERANCES[precision]


def step(model, *parts):
    """The new caches, and their scores."""
    flight = model.start([Part(*part) for part in parts])
    flight.land()
    return flight.caches, flight.on_device[1].numpy()


def cache_of(model, text):
    return step(model, (model.empty, text))[0][0]


def test_pieces_and_single_tokens_cross_the_ends_of_pages(any_model):
    (model, tolerance), text = any_model, text_of(3 * PAGE + 9)
    cache = model.empty
    for length in (1, 1, PAGE - 3, 1, 1, 7, 2 * PAGE, 1):
        (cache,), scores = step(model, (cache, text[cache.length : cache.length + length]))
        assert_close(scores, [next_scores(text[: cache.length])], tolerance)


@pytest.mark.parametrize("chats", [2, 9, MOST_CHATS])
def test_each_chat_of_a_step_sees_its_own_text_alone(any_model, chats):
    (model, tolerance), texts = any_model, [text_of(2 + 21 * number) for number in range(chats)]
    _, scores = step(model, *((cache_of(model, text[:-1]), text[-1:]) for text in texts))
    assert_close(scores, [*map(next_scores, texts)], tolerance)


def test_what_an_earlier_chat_left_in_a_page_is_never_read(any_model):
    (model, tolerance), text = any_model, text_of(8)
    cache_of(model, text_of(3 * PAGE))
    for pool in model._pools.arrays:
        model._link.upload_later(np.full(pool.shape, np.nan, pool.dtype), pool)
    (cache,), first = step(model, (model.empty, text[:-1]))
    _, second = step(model, (cache, text[-1:]))
    assert_close([*first, *second], [next_scores(text[:-1]), next_scores(text)], tolerance)


def test_two_branches_within_one_page_keep_apart(model):
    stem = text_of(PAGE + 5)
    shared = cache_of(model, stem)
    branches, _ = step(model, (shared, [1]), (shared, [2]))
    _, scores = step(model, *((cache, [3]) for cache in branches))
    assert_close(scores, [next_scores((*stem, token, 3)) for token in (1, 2)], 1e-4)


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_chats_join_and_leave_a_running_batch_with_greedy_tokens_unchanged(model, monkeypatch, looks_ahead):
    monkeypatch.setattr(model, "looks_ahead", looks_ahead)
    scheduler, chats, launches = Scheduler(model), [], model.session.stats.launches
    for number in range(MOST_CHATS + 2):
        chats.append(scheduler.submit(Request(text_of(3 + 9 * number), 30 - number)))
        scheduler.step()
    while scheduler.step():
        pass
    assert [chat.tokens for chat in chats] == [
        greedy(chat.request.prompt, chat.most_tokens) for chat in chats
    ]
    assert model.session.stats.launches - launches < 6 * sum(len(chat.tokens) for chat in chats)


def test_a_token_costs_no_copy_of_the_cache_and_no_download_of_the_scores(model):
    scheduler = Scheduler(model)
    tokens = scheduler.tokens(scheduler.submit(Request(text_of(2 * PAGE + 1), 20)))
    next(tokens), next(tokens)
    before = model.session.stats
    assert len([*tokens]) == 18
    after = model.session.stats
    assert (after.device_bytes, after.kernels_built) == (before.device_bytes, before.kernels_built)
    assert after.bytes_from_device - before.bytes_from_device <= 18 * 4 * MOST_CHATS


def test_pages_serve_again_once_their_chats_have_gone(model):
    held = []
    for _ in range(5):
        cache_of(model, text_of(CONTEXT - 1))
        held.append(model.session.stats.device_bytes)
    assert len(set(held)) == 1


def test_norms_rotary_positions_and_gates_ride_in_the_products(portable_device):
    model = stepper("built", portable_device, "fp16")
    cache = cache_of(model, text_of(5))
    before = model.session.stats.launches
    step(model, (cache, [1]))
    assert model.session.stats.launches - before <= 7 * LAYERS + 4


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(1.3, 0.4), Sampling(1.0, 1e-6)], ids=str)
def test_draws_on_the_device_follow_the_softmax_within_top_p(any_model, sampling):
    (model, _), text, counts = any_model, text_of(4), np.zeros(TOKENS)
    cache, dice = cache_of(model, text[:-1]), np.random.default_rng(0).integers(2**32, size=(100, MOST_CHATS))
    for own in dice.tolist():
        flight = model.start([Part(cache, text[-1:], sampling, number) for number in own])
        np.add.at(counts, flight.land(), 1)
    shares = np.exp(flight.on_device[1].numpy()[0].astype(np.float64) / sampling.temperature)
    likelier = (shares * (shares > shares[:, None])).sum(1)
    shares *= likelier < sampling.top_p * shares.sum()
    expected = dice.size * shares / shares.sum()
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 4 * expected**0.5 + 2).all()


@pytest.mark.slow
def test_a_cache_that_overflows_halves_is_widened_under_running_chats(portable_device):
    source = llama("built", value_scale=3e4)
    source.doc_string = os.urandom(8).hex()  # the cache remembers what a model has learnt
    scheduler = Scheduler(open_stepper(UnbuiltSession(source, device=portable_device, precision="fp16")))
    chats = [scheduler.submit(Request(text_of(length), 4)) for length in (1, 70)]
    assert [[*scheduler.tokens(chat)] for chat in chats] == [greedy(text_of(n), 4) for n in (1, 70)]


def test_a_chat_past_the_models_positions_fails_alone(model):
    scheduler = Scheduler(model)
    long, short = (scheduler.submit(Request(text_of(length), 9)) for length in (CONTEXT - 3, 5))
    assert [*scheduler.tokens(short)] == greedy(text_of(5), 9)
    with pytest.raises(clinfer.ClinferError, match="GroupQueryAttention"):
        [*scheduler.tokens(long)]
    assert long.tokens == greedy(text_of(CONTEXT - 3), 4)


def test_a_model_that_reads_its_past_otherwise_runs_with_copies(cpu_device):
    source = llama("plain")
    make = type(source.graph.node[0])
    source.graph.node[-1].output[0] = "scores"
    source.graph.node.extend(
        [
            make(op_type="ReduceSum", input=["present.0.key"], output=["shift"]),
            make(op_type="Add", input=["scores", "shift"], output=["logits"]),
        ]
    )
    model = open_stepper(UnbuiltSession(source, device=cpu_device))
    scheduler = Scheduler(model)
    assert isinstance(model, CopyingStepper)
    assert [*scheduler.tokens(scheduler.submit(Request(text_of(5), 6)))] == greedy(text_of(5), 6)
