import itertools
import os
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from clinfer import ClinferError
from tests.compiler.graph.models import dense_layer, load, parse, point_weights_at, save_external

PASS_ON = "g () => (y) { y = Identity(w) }"


def weights_of(model, name="w"):
    return model.graph.initializers[name].constant


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("sizes", [(), (0, 3), (3,), (99, 101)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_weights_arrive_unchanged(tmp_path, dtype, sizes, external):
    array = np.asarray(np.random.default_rng(0).integers(-7, 7, sizes)).astype(dtype)
    model = parse(PASS_ON, w=array)
    loaded = weights_of(load(save_external(model, tmp_path / "model.onnx") if external else model))
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.shape)
    np.testing.assert_array_equal(loaded.astype(np.float32), array.astype(np.float32))


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("still_marked_external", [False, True])
def test_weights_that_were_external_once_are_read_from_inside(tmp_path, size, still_marked_external):
    array = np.arange(size, dtype=np.float32)
    path = save_external(parse(PASS_ON, w=array), tmp_path / "model.onnx")
    model = onnx.load(path, load_external_data=not still_marked_external)
    if still_marked_external:
        onnx.external_data_helper.load_external_data_for_tensor(model.graph.initializer[0], str(tmp_path))
    np.testing.assert_array_equal(weights_of(load(model)), array)


def test_a_tensors_fields_may_come_in_any_order():
    array = np.arange(2000, dtype=np.float32)
    fields = [
        TensorProto(**field).SerializeToString()
        for field in (
            {"dims": [2000], "name": "w"},
            {"data_type": TensorProto.FLOAT},
            {"raw_data": array.tobytes()},
            {"data_location": TensorProto.DEFAULT, "doc_string": "long " * 1000},
        )
    ]

    def inside(number, data):
        return bytes([number << 3 | 2, len(data) & 127 | 128, len(data) >> 7]) + data

    for order in itertools.permutations(fields):
        # protobuf merges a second graph into the first.
        data = parse(PASS_ON).SerializeToString() + inside(7, inside(5, b"".join(order)))
        np.testing.assert_array_equal(weights_of(load(data)), array)


def test_loading_copies_the_weights_once(tmp_path):
    array = np.ones(4 << 20, np.float32)
    onnx.save(parse(PASS_ON, w=array), tmp_path / "model.onnx")
    tracemalloc.start()
    loaded = load(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * array.nbytes
    assert np.shares_memory(weights_of(loaded), weights_of(loaded))


def test_large_constants_in_branches_and_functions_are_read():
    model = parse("""
        g (bool c) => (float[64,64] y) {
            y = If(c) <then_branch = a () => (t) { t = Constant<value = float {0}>() },
                       else_branch = b () => (e) { e = local.Table() }>
        }
        <domain: "local", opset_import: ["": 18]> Table () => (z) { z = Constant<value = float {0}>() }
    """)
    weights = dense_layer()[1]
    model.graph.node[0].attribute[0].g.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(weights))
    model.functions[0].node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(-weights))
    branches = load(model).graph.nodes[0].attributes
    np.testing.assert_array_equal(branches["then_branch"].value.outputs[0].constant, weights)
    np.testing.assert_array_equal(branches["else_branch"].value.outputs[0].constant, -weights)


def test_a_loaded_model_no_longer_refers_to_its_files(tmp_path):
    model, weights = dense_layer()
    loaded = load(save_external(model, tmp_path / "model.onnx"))
    assert loaded.external_files == (tmp_path / "weights.bin",)
    np.testing.assert_array_equal(numpy_helper.to_array(loaded.to_proto().graph.initializer[0]), weights)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (TensorProto(data_type=1, dims=[4], raw_data=bytes(12)), "holds 12 bytes.*needs 16"),
        (TensorProto(data_type=1, dims=[4], raw_data=bytes(8000)), "holds 8,000 bytes"),
        (TensorProto(data_type=1, dims=[4], float_data=[1]), "holds 1 values"),
        (TensorProto(data_type=1, dims=[1 << 36]), "holds 0 values"),
        (TensorProto(data_type=1, dims=[1], float_data=[1], int64_data=[1]), "another type"),
        (TensorProto(data_type=1, dims=[-2, -2], raw_data=bytes(16)), "negative size"),
        (TensorProto(data_type=99), "unknown element type"),
        (TensorProto(data_type=1, data_location=TensorProto.EXTERNAL), "no valid place"),
    ],
)
def test_data_that_does_not_fit_its_shape_is_refused(tensor, cause):
    model = parse(PASS_ON)
    tensor.name = "w"
    model.graph.initializer.append(tensor)
    with pytest.raises(ClinferError, match=f"'w' .*{cause}"):
        load(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "missing"),
        (b"", "truncated"),
        (bytes(100), "100 bytes.*truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ],
)
def test_missing_or_short_external_weights_are_named(tmp_path, content, cause):
    path = save_external(dense_layer()[0], tmp_path / "model.onnx")
    (tmp_path / "weights.bin").unlink()
    if content is not None:
        (tmp_path / "weights.bin").write_bytes(content)
    with pytest.raises(ClinferError, match=rf"weights\.bin.*{cause}"):
        load(path)


def test_external_weights_need_a_path(tmp_path):
    with pytest.raises(ClinferError, match="Pass the path"):
        load(save_external(dense_layer()[0], tmp_path / "model.onnx").read_bytes())


@pytest.mark.parametrize("location", ["../private.bin", "{root}/private.bin", "link.bin", "up/private.bin"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    path = save_external(dense_layer()[0], tmp_path / "inner" / "model.onnx")
    (path.parent / "weights.bin").rename(tmp_path / "private.bin")
    (path.parent / "link.bin").symlink_to(tmp_path / "private.bin")
    (path.parent / "up").symlink_to(tmp_path)
    point_weights_at(path, location.format(root=tmp_path))
    with pytest.raises(ClinferError, match="outside its folder"):
        load(path)


def test_a_snapshot_of_the_hub_cache_may_link_to_its_blobs(tmp_path):
    model, weights = dense_layer()
    blobs = save_external(model, tmp_path / "models--owner--repo" / "blobs" / "model.onnx").parent
    snapshot = blobs.parent / "snapshots" / "0123" / "onnx"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(blobs.iterdir())):
        blob = file.rename(blobs / f"hash{number}")
        (snapshot / file.name).symlink_to(os.path.relpath(blob, snapshot))
    np.testing.assert_array_equal(weights_of(load(snapshot / "model.onnx")), weights)


def test_a_link_to_a_model_finds_the_weights_beside_the_model(tmp_path):
    model, weights = dense_layer()
    (tmp_path / "latest.onnx").symlink_to(save_external(model, tmp_path / "v3" / "model.onnx"))
    np.testing.assert_array_equal(weights_of(load(tmp_path / "latest.onnx")), weights)


def sparse(indices, sizes=(2, 3)):
    values = numpy_helper.from_array(np.array([5, 7], np.float32), "w")
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), sizes)


@pytest.mark.parametrize("as_node", [False, True])
@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_constants_become_dense(indices, as_node):
    model = parse(PASS_ON)
    if as_node:
        model.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse(indices)))
    else:
        model.graph.sparse_initializer.append(sparse(indices))
    assert weights_of(load(model)).tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [(sparse([1, 6]), "don't fit"), (sparse([-1, 2]), "don't fit"), (sparse([0, 1], [1 << 34]), "limit")],
)
def test_a_bad_sparse_constant_is_refused(tensor, cause):
    model = parse(PASS_ON)
    model.graph.sparse_initializer.append(tensor)
    with pytest.raises(ClinferError, match=cause):
        load(model)


def test_each_external_weight_is_aligned_and_can_be_freed_alone(tmp_path):
    arrays = {"odd": np.ones(3, bool), "few": np.arange(5.0, dtype=np.float32), "odder": np.ones(2, bool)}
    arrays["w"] = np.arange(1 << 20, dtype=np.float32)
    model = parse("g () => (odd, few, odder, w) {}", **arrays)
    path = save_external(model, tmp_path / "model.onnx")
    loaded = {name: weights_of(load(path), name) for name in arrays}
    for name, array in loaded.items():
        np.testing.assert_array_equal(array, arrays[name])
        assert array.flags.aligned and array.base.nbytes == array.nbytes


def test_external_tensors_may_share_their_bytes_under_any_spelling_of_the_file(tmp_path):
    whole = np.arange(1 << 20, dtype=np.float32)
    model = parse("g () => (w, part) {}", w=whole, part=whole[:9])
    path = save_external(model, tmp_path / "model.onnx")
    model = onnx.load(path, load_external_data=False)
    first, second = model.graph.initializer
    second.ClearField("external_data")
    for key, value in {"location": f"./{first.external_data[0].value}", "offset": "400"}.items():
        second.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())
    loaded = load(path)
    np.testing.assert_array_equal(weights_of(loaded, "part"), whole[100:109])
    assert np.shares_memory(weights_of(loaded, "part"), weights_of(loaded))
