import asyncio
import os
from dataclasses import replace

import pytest

from clinfer.device import host
from clinfer.device.records import RECORDS
from clinfer.serving import lingering


@pytest.mark.parametrize(
    ("changes", "cores", "expected"),
    [
        ({}, 16, True),
        ({}, 4, False),
        ({"shares_host_memory": True}, 16, False),
        ({"family": "cpu"}, 16, False),
    ],
)
def test_only_a_card_s_host_with_spare_cores_lingers(changes, cores, expected, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: cores)
    assert lingering.can_linger(replace(RECORDS["generic-gpu"], **changes)) == expected


def test_a_worker_gives_up_on_silence_and_leaves_a_message_unread(monkeypatch):
    reading, writing = os.pipe()
    lingering.linger_on(reading)
    monkeypatch.setattr(lingering, "_SECONDS", 3600)
    os.write(writing, b"message")
    lingering.linger_on(reading)
    assert os.read(reading, 99) == b"message"
    os.close(reading)
    os.close(writing)


def test_a_loop_stops_turning_and_can_start_again(monkeypatch):
    turns = []
    monkeypatch.setattr(os, "sched_yield", lambda: turns.append(None))
    monkeypatch.setattr(lingering, "_SECONDS", 0.2)

    async def count_turns():
        lingerer, counts = lingering.LoopLingerer(), []
        for wanted in True, False, True:
            turns.clear()
            if wanted:
                lingerer.extend()
            await asyncio.sleep(0.3)
            counts.append(len(turns))
        return counts

    assert [count > 0 for count in asyncio.run(count_turns())] == [True, False, True]
