"""When samples are due, on a made-up clock."""

import pytest

from clinfer.assess.profile.agent.pace import Pace


def samples_in_a_second(pace, cost):
    end, count = pace.slot_end + 1, 0
    while pace.slot_end < end:
        assert pace.advance(pace.due) == 1
        pace.charge(cost)
        count += 1
    return count


@pytest.mark.parametrize(("cost", "expected"), [(0, 150), (300e-6, 150), (800e-6, 75), (0.1, 50)])
def test_dear_samples_are_taken_less_often_down_to_a_third(cost, expected):
    pace = Pace(150, 0.0)
    samples_in_a_second(pace, cost)
    assert samples_in_a_second(pace, cost) == pytest.approx(expected, abs=2)


def test_one_stall_changes_nothing_and_the_rate_recovers_from_many():
    pace = Pace(150, 0.0)
    pace.charge(5)
    assert samples_in_a_second(pace, 0) == pytest.approx(150, abs=1)
    assert samples_in_a_second(pace, 5) < 75
    samples_in_a_second(pace, 0)
    assert samples_in_a_second(pace, 0) == pytest.approx(150, abs=1)


def test_a_late_sample_takes_the_slots_that_it_passed():
    pace = Pace(100, 0.0)
    assert pace.advance(0.5) in (50, 51)
    assert 0.5 < pace.due < 0.52
