import pytest

from clinfer import ClinferError
from clinfer.errors import ClinferWarning
from clinfer.serving.fleet import Node, common_fingerprints, placement

GPU, CPU = Node("a1", "first", ("H100",)), Node("b2", "second", ("EPYC",))
BARE = Node("c3", "third", problem="No working OpenCL device was found.")


def test_each_node_of_a_mixed_fleet_gets_one_replica():
    assert placement([GPU, CPU], None) == ({"num_replicas": 2, "max_replicas_per_node": 1}, {})


@pytest.mark.parametrize(("replicas", "expected"), [(None, 2), (5, 5)])
def test_a_node_without_a_device_is_left_out_with_a_notice(replicas, expected):
    with pytest.warns(ClinferWarning, match="third gets no replica. No working"):
        deployment, actor = placement([GPU, BARE, CPU], replicas)
    assert deployment["num_replicas"] == expected
    assert actor == {"label_selector": {"ray.io/node-id": "!in(c3)"}}


def test_a_fleet_without_any_device_is_refused():
    with pytest.raises(ClinferError, match="third: No working"):
        placement([BARE], 2)


def test_nodes_must_hold_the_same_model_under_one_name():
    first, same, other = (Node(name, name, fingerprints={"m": {"m": name[0]}}) for name in ("a1", "a2", "b"))
    assert common_fingerprints([BARE, first, same]) == {"m": {"m": "a"}}
    with pytest.raises(ClinferError, match="a1 and b hold different models as 'm'"):
        common_fingerprints([first, same, other])
