import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clinfer
from clinfer.generation.paging import open_stepper
from clinfer.generation.sampling import Sampling
from clinfer.generation.scheduler import PromptTooLong, Request, Scheduler
from clinfer.runtime.decoding import PAGE
from tests.generation.models import TOKEN_BYTES, TOKENS, greedy_without_a_cache, tiny_decoder

END, PAGE_BYTES = TOKENS, PAGE * TOKEN_BYTES
FIRST_TURN = (*range(30), END, 7, 7)
SECOND_TURN = (*FIRST_TURN, *range(40, 60), END, *range(20), END, 7, 7)


@pytest.fixture(scope="module")
def session(cpu_device):
    return clinfer.InferenceSession(tiny_decoder(context=999), device=cpu_device)


@pytest.fixture
def model(session):
    """It notes each step's place and length, and its scores."""
    model = open_stepper(session)
    model.steps, model.scores, start = [], [], model.start

    def watched(parts, before=None):
        model.steps += [(part.cache.length, len(part.tokens)) for part in parts]
        flight = start(parts, before)
        model.scores.append(flight.on_device[1])
        return flight

    model.start = watched
    return model


def scheduler_of(model, pages=16, **options):
    return Scheduler(model, stops={END}, cache_bytes=pages * PAGE_BYTES, **options)


def finished(scheduler, *requests):
    chats = [scheduler.submit(request) for request in requests]
    while scheduler.step():
        pass
    return chats


def test_a_long_prompt_goes_in_pieces_between_the_steps_of_others(model):
    prompt = tuple(np.arange(300) % TOKENS)
    long, short = finished(scheduler_of(model), Request(prompt, 3), Request((1, 2), 3))
    assert model.steps[:6] == [(0, 128), (0, 2), (128, 128), (2, 1), (256, 44), (3, 1)]
    assert long.tokens == greedy_without_a_cache(prompt, 3, 999)
    assert short.tokens == greedy_without_a_cache((1, 2), 3, 999)


def test_a_seed_gives_the_same_tokens_whatever_else_runs(model):
    requests = [Request(FIRST_TURN[: 5 + seed], 20, Sampling(2.0, 0.9, seed)) for seed in range(6)]
    alone = [finished(scheduler_of(model), request)[0].tokens for request in requests]
    scheduler = scheduler_of(model, 3)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda request: list(scheduler.tokens(scheduler.submit(request))), requests))
    assert together == alone and len(set(map(tuple, alone))) == 6


def test_the_next_turn_reads_only_what_is_new_and_gets_the_same_bits(model):
    finished(scheduler_of(model), Request(SECOND_TURN, 1))
    cold, scheduler = model.scores[-1], scheduler_of(model)
    finished(scheduler, Request(FIRST_TURN, 5, owner="a"))
    model.steps.clear()
    (chat,) = finished(scheduler, Request(SECOND_TURN, 1, owner="a"))
    assert chat.cached_tokens == 31 and model.steps == [(31, 23), (54, 21), (75, 2)]
    assert model.scores[-1].numpy().tobytes() == cold.numpy().tobytes()
    assert scheduler.cache_bytes == 2 * PAGE_BYTES  # the first turn's has gone


@pytest.mark.parametrize(
    ("first_owner", "owner", "prompt"),
    [
        ("a", "b", SECOND_TURN),
        (None, None, SECOND_TURN),
        ("a", "a", (*FIRST_TURN[:29], 99, *SECOND_TURN[30:])),
    ],
)
def test_no_other_owner_and_no_near_guess_finds_a_cache(model, first_owner, owner, prompt):
    scheduler = scheduler_of(model)
    finished(scheduler, Request(FIRST_TURN, 1, owner=first_owner))
    model.steps.clear()
    (chat,) = finished(scheduler, Request(prompt, 1, owner=owner))
    assert chat.cached_tokens == 0 and model.steps[0] == (0, 31)


def test_two_branches_of_one_conversation_do_not_change_each_other(model):
    scheduler, prompts = scheduler_of(model), [(*FIRST_TURN, 1, 2), (*FIRST_TURN, 3)]
    finished(scheduler, Request(FIRST_TURN, 1, owner="a"))
    chats = finished(scheduler, *(Request(prompt, 4, owner="a") for prompt in prompts))
    assert [chat.cached_tokens for chat in chats] == [31, 31]
    assert [chat.tokens for chat in chats] == [greedy_without_a_cache(prompt, 4, 999) for prompt in prompts]


def test_chats_wait_in_order_for_room_and_kept_caches_give_way(model):
    scheduler = scheduler_of(model, 3)
    finished(scheduler, Request(FIRST_TURN, 1, owner="a"))
    chats = [scheduler.submit(Request((1,), count)) for count in (179, 59, 2)]
    scheduler.step()
    assert [chat.admitted for chat in chats] == [True, False, False]
    assert scheduler.cache_bytes == 3 * PAGE_BYTES
    chats[0].cancel()
    while scheduler.step():
        assert scheduler.cache_bytes <= 3 * PAGE_BYTES
    assert [len(chat.tokens) for chat in chats] == [1, 59, 2] and scheduler.cache_bytes == 0


def test_no_more_chats_run_than_are_allowed_and_a_cancelled_one_never_starts(model):
    scheduler = scheduler_of(model, most_chats=1)
    chats = [scheduler.submit(Request((1,), 2)) for _ in range(3)]
    scheduler.step()
    chats[1].cancel()
    finished(scheduler)
    assert model.steps == [(0, 1), (1, 1)] * 2 and not chats[1].admitted


def test_the_budget_bounds_the_context(model):
    scheduler = scheduler_of(model, 1, context=500)
    assert len(finished(scheduler, Request((1, 2, 3), 99))[0].tokens) == PAGE - 3
    with pytest.raises(PromptTooLong, match=r"64 tokens.*holds 64"):
        scheduler.submit(Request(SECOND_TURN[:PAGE], 1))


@pytest.mark.parametrize("length", [1, 200])
def test_a_run_that_fails_ends_only_its_own_chat(model, length):
    scheduler = scheduler_of(model)
    bad, good = finished(scheduler, Request((9999,) + (1,) * length, 3), Request((1, 2), 3))
    with pytest.raises(clinfer.ClinferError, match="out of range"):
        next(scheduler.tokens(bad))
    assert list(itertools.islice(scheduler.tokens(good), 9)) == greedy_without_a_cache((1, 2), 3, 999)
