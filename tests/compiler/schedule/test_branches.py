import re
from dataclasses import replace

import pytest

from tests.compiler.kernels.gpu.test_chain import CHAINING
from tests.small_models import check, launches_of, parse_model, plan

BLOCK = parse_model(
    "float[1, 16, 12, 12] x, float[16, 16, 1, 1] First, float[16, 16, 1, 1] In, float[16, 16, 3, 3] Mid, "
    "float[32, 16, 1, 1] Out, float[32, 16, 1, 1] Across",
    """s = Conv(x, First) t = Relu(s) a = Conv(t, In) b = Conv<pads = [1, 1, 1, 1]>(a, Mid) c = Conv(b, Out)
    shortcut = Conv(t, Across) y = Add(c, shortcut)""",
)
SHUFFLE = parse_model(
    "float[1, 16, 9, 9] x, float[10, 16, 1, 1] Left, float[10, 16, 3, 3] Right, float[10, 10, 1, 1] Next",
    """a = Conv(x, Left) b = Conv<pads = [1, 1, 1, 1]>(x, Right) both = Concat<axis = 1>(a, b)
    apart = Constant<value_ints = [1, 2, 10, 9, 9]>() whole = Constant<value_ints = [1, 20, 9, 9]>()
    r = Reshape(both, apart) t = Transpose<perm = [0, 2, 1, 3, 4]>(r) shuffled = Reshape(t, whole)
    kept, taken = Split<axis = 1, num_outputs = 2>(shuffled)
    c = Conv(taken, Next) y = Concat<axis = 1>(kept, c)""",
)


def levels_and_members(model):
    compiled = plan(model, replace(CHAINING, compute_units=132), precision="fp16")
    (launch,) = launches_of(compiled)
    table = re.search(r"members\[\]\[4\] = .*", compiled.sources[launch.source].text)[0]
    opens = re.findall(r"(\d)\},", table)
    return opens.count("1"), len(opens)


def test_a_shortcut_runs_beside_its_block():
    levels, members = levels_and_members(BLOCK)
    assert levels == members - 1 == 5


def test_a_copy_runs_beside_the_concatenation_that_it_is_cut_from():
    levels, members = levels_and_members(SHUFFLE)
    assert (levels, members) == (5, 7)


@pytest.mark.parametrize("model", [BLOCK, SHUFFLE], ids=["shortcut", "shuffle"])
def test_the_order_changes_no_result(chaining_device, model):
    check(model, chaining_device)
    check(model, chaining_device, precision="fp16", tolerance=4e-3)
