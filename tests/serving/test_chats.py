"""The server's side of chats, with workers that only note what they are told."""

import asyncio
import pickle
import time

import pytest

from clinfer.generation.scheduler import Request
from clinfer.serving.chats import Chats
from clinfer.serving.metrics import Metrics
from clinfer.serving.openai_requests import CHAT, read_request
from clinfer.serving.options import ServeOptions
from clinfer.serving.refusal import Refusal
from clinfer.serving.service import Service
from clinfer.serving.worker import Progress

REQUEST = Request((1, 2, 3), 5, owner="ann")


class Listener:
    loaded = True

    def __init__(self):
        self.turns, self.news = [], {}

    async def take_turn(self, turn):
        self.turns.append(turn)
        return self.news, 0


def chats_on(*workers):
    return Chats("chat", workers, lambda rank: None, ServeOptions(), Metrics())


def test_a_conversation_keeps_to_its_worker_unless_that_is_much_busier_or_gone():
    workers = Listener(), Listener()
    chats = chats_on(*workers)
    with chats.open(REQUEST, 0) as first, chats.open(REQUEST, 0) as second, chats.open(REQUEST, 0) as third:
        assert first.rank == second.rank != third.rank
        workers[first.rank].loaded = None
        asyncio.run(chats.take_turn(third.rank))
        assert list(workers[third.rank].turns[0].new) == [0, 1, 2]


def test_only_a_chat_that_has_not_begun_gets_503_for_waiting():
    chats = chats_on(worker := Listener())
    worker.news = {0: Progress([9], 0, False, None)}
    long_ago = time.perf_counter() - 60
    with chats.open(REQUEST, long_ago) as running, chats.open(REQUEST, long_ago) as waiting:
        asyncio.run(chats.take_turn(0))
        chats.refuse_waiting_longer_than(30, "No room.")
        assert asyncio.run(running.next_tokens()) == [9]
        with pytest.raises(Refusal) as refusal:
            asyncio.run(waiting.next_tokens())
        asyncio.run(chats.take_turn(0))
    assert refusal.value.status == 503 and worker.turns[1].cancelled == [1]


def test_a_mistake_in_a_large_body_keeps_its_name_on_the_way_from_another_process():
    body = b'{"model": "chat", "messages": [{"role": "user", "content": ""}], "n": 2}'
    model, mistake = pickle.loads(pickle.dumps(read_request(CHAT, body)))
    assert (model, mistake.param, mistake.code) == ("chat", "n", "unsupported_parameter")


def test_other_work_gets_its_turns_between_refusals(models):
    async def refused_before_ten_turns():
        service = Service([models["affine"]], ServeOptions())
        refusals = [asyncio.create_task(service.before_refusing(429)) for _ in range(100)]
        for _ in range(10):
            await asyncio.sleep(0)
        early = sum(refusal.done() for refusal in refusals)
        await asyncio.gather(*refusals)
        return early

    assert 0 < asyncio.run(refused_before_ten_turns()) <= 10
