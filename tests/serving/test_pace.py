import pytest

from clinfer.serving import ServeOptions
from clinfer.serving.pace import Pace

SHORT, LONG = ((16,),), ((512,),)


@pytest.mark.parametrize(("rows", "seconds", "most"), [(1, 0.01, 32), (1, 4, 3), (8, 16, 7), (1, 40, 0)])
def test_a_batch_takes_a_quarter_of_the_hang_limit_at_most(rows, seconds, most):
    pace = Pace(ServeOptions(hang_seconds=60))
    pace.record(LONG, rows, seconds)
    assert pace.most_rows(LONG) == most


def test_a_new_shape_is_as_slow_as_a_larger_one_and_otherwise_runs_alone():
    pace = Pace(ServeOptions())
    pace.record(SHORT, 1, 0.001)
    assert pace.most_rows(LONG) == 0
    pace.record(LONG, 1, 5)
    assert [pace.most_rows(((length,),)) for length in (16, 100, 512, 513)] == [32, 3, 3, 0]
