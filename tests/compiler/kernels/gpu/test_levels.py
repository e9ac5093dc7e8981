import numpy as np

from clinfer.compiler.ir import sizes
from clinfer.compiler.kernels.gpu.levels import levels_of
from clinfer.compiler.kernels.writer import Kernel
from clinfer.compiler.schedule.groups import Buffer

BUFFERS = {name: Buffer("constant" if name == "w" else "scratch", np.dtype("f4"), 1) for name in "abcdexw"}


def levels(*members, work_groups=1):
    """Each is the buffers that it reads, `>`, and the one that it writes."""
    kernels = [
        Kernel(
            "", "", tuple(BUFFERS[name] for name in text.replace(">", "")), False, (), work_groups, 128,
            written=frozenset([BUFFERS[text[-1]]]),
        )
        for text in members
    ]  # fmt: skip
    return levels_of(kernels, units=4)


def test_a_member_follows_only_those_whose_results_it_reads():
    assert levels("x>a", "a>b", "x>c", "c>d", "bd>e") == [0, 1, 0, 1, 2]


def test_a_member_follows_those_that_read_or_write_what_it_writes():
    assert levels("x>a", "a>b", "bx>c", "w>x") == [0, 1, 2, 3]
    assert levels("x>a", "x>a") == [0, 1]


def test_a_level_has_no_more_work_groups_than_are_resident():
    assert levels("x>a", "x>b", "x>c", work_groups=3) == [0, 0, 1]
    assert levels("x>a", "x>b", work_groups=20) == [0, 1]


def test_weights_are_widened_no_sooner_than_beside_the_member_before():
    assert levels("x>a", "a>b", "w>c", "bc>d") == [0, 1, 1, 2]


def test_members_of_open_sizes_keep_their_order():
    assert levels("x>a", "x>b", work_groups=sizes.symbol("n")) == [0, 1]
