import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession
from tests.small_models import CPU, GPU, NVIDIA, assert_close, make_feeds, parse_model, plan, reference

ODD_NAME = '{} */ }} \n#error marker "\\ {{{{ 7 * 7 }}}} é\\'


def model_named(pattern):
    model = parse_model(
        "int64[n] ids, float[7, 16] Table, float[16, 16] Weights",
        """a = Gather(Table, ids) b = MatMul(a, Weights) c = Softmax(b)
        axis = Constant<value_int = 1>() y = CumSum(c, axis)""",
    )
    graph = model.graph
    for named in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        named.name = pattern.format(named.name)
    for node in graph.node:
        node.input[:], node.output[:] = ([*map(pattern.format, names)] for names in (node.input, node.output))
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = pattern.format("n")
    return model


@pytest.mark.parametrize("record", [CPU, GPU, NVIDIA], ids=["cpu", "gpu", "tensor_cores"])
def test_source_is_the_same_whatever_the_model_names_things(record):
    plain, odd = (plan(model_named(pattern), record, precision="fp16") for pattern in ("{}", ODD_NAME))
    assert len(plain.sources) >= 3
    assert plain.sources == odd.sources


def test_a_model_with_odd_names_runs_and_is_blamed_by_them(cpu_device):
    model, ids = model_named(ODD_NAME), ODD_NAME.format("ids")
    session, feeds = InferenceSession(model, device=cpu_device), make_feeds(model, {ODD_NAME.format("n"): 5})
    assert_close(session.run(None, feeds), reference(model, feeds))
    with pytest.raises(ClinferError) as error:
        session.run(None, {ids: np.array([9])})
    assert repr(ODD_NAME.format("a")) in str(error.value)


def test_a_plan_knows_which_weights_are_only_looked_up():
    inputs = "int64[n] ids, float[70, 16] Table, float[16, 16] Weights"
    compiled = plan(parse_model(inputs, "a = Gather(Table, ids) y = MatMul(a, Weights)"), CPU)
    assert [item.data.nbytes for item in compiled.constants if item.is_table] == [70 * 16 * 4]


@pytest.mark.parametrize("record", [CPU, GPU], ids=["cpu", "gpu"])
def test_samples_at_places_from_data_are_not_written_out_for_every_lane(record):
    inputs = "float[1, 2, h, w] x, float[1, 8, 32, 32] offsets, float[1, 2, 2, 2] Filters"
    compiled = plan(parse_model(inputs, "y = DeformConv(x, Filters, offsets)"), record)
    assert max(source.text.count("\n") for source in compiled.sources) < 1500
