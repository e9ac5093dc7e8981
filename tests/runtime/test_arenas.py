from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from clinfer import ClinferError
from clinfer.device.context import open_context
from clinfer.device.memory import Memory
from clinfer.device.transfer import Link
from clinfer.runtime.arenas import Residents
from clinfer.runtime.plan import ARENAS, Weights

KIB = 1024


@pytest.fixture
def link(cpu_device):
    record = replace(cpu_device.capabilities, chains=True, max_allocation=64 * KIB)
    return Link(Memory(open_context(cpu_device), record))


def weights(number, nbytes=KIB):
    return Weights(str(number), np.random.default_rng(number).integers(0, 256, nbytes, np.uint8), False)


def assert_placed(link, constants, parts):
    for item, part in zip(constants, parts, strict=True):
        for buffer, start in ((part.buffer, 0), (part.whole.buffer, part.start)):
            found = np.empty_like(item.data)
            cl.enqueue_copy(link.context.queue, found, buffer, src_offset=start)
            np.testing.assert_array_equal(found, item.data)


def test_weights_of_any_size_lie_apart_in_one_arena(link):
    constants = [weights(number, nbytes) for number, nbytes in enumerate((1, 513, 4, 5000))]
    empty, *parts = Residents(link).place([weights(9, 0), *constants])
    assert_placed(link, constants, parts)
    assert {part.whole for part in parts} == {empty.whole}


def test_a_second_plan_uploads_only_what_is_its_own(link):
    residents, constants = Residents(link), [*map(weights, range(5))]
    first, second = residents.place(constants[:4]), residents.place(constants[1:])
    assert second[:3] == first[1:]
    assert link.bytes_to_device == link.memory.used == 5 * KIB
    assert_placed(link, constants[1:], second)


def test_a_small_share_does_not_keep_a_large_arena_alive(link):
    residents = Residents(link)
    first = residents.place([weights(0, 32 * KIB), weights(1)])
    second = residents.place([weights(1)])
    del first
    assert link.memory.used == KIB
    assert_placed(link, [weights(1)], second)


def test_weights_that_are_scattered_over_many_arenas_are_gathered(link):
    residents, constants = Residents(link), [*map(weights, range(ARENAS + 3))]
    earlier = [residents.place([item]) for item in constants]
    parts = residents.place(constants)
    assert len({part.whole for part in parts}) == ARENAS
    assert len({*parts} & {part for (part,) in earlier}) == ARENAS - 1
    assert_placed(link, constants, parts)


def test_more_than_the_arenas_hold_is_refused(link):
    with pytest.raises(ClinferError, match="too large"):
        Residents(link).place([weights(number, 40 * KIB) for number in range(ARENAS + 1)])
    assert link.memory.used == 0
