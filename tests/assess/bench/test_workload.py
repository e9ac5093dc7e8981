import numpy as np
import pytest

from clinfer import ClinferError, compile_bundle
from clinfer.assess.bench.model import read_model
from clinfer.assess.bench.workload import load_workload, make_workload, save_workload
from tests.serving.running import save_model


def test_poisson_arrivals_have_the_rate_and_exponential_gaps(affine):
    workload = make_workload(affine, rate=1000, seconds=20)
    gaps = np.diff(workload.arrivals)
    assert workload.rate == 1000
    assert np.mean(gaps > 1e-3) == pytest.approx(np.exp(-1), abs=0.01)
    assert make_workload(affine, rate=1000, seconds=20).digest() == workload.digest()
    assert make_workload(affine, rate=1000, seconds=20, seed=1).digest() != workload.digest()


def test_a_trace_brings_its_sizes_to_real_samples(text_model, tmp_path):
    np.savez(tmp_path / "one.npz", ids=[[5, 6, 7]], mask=[[1, 1, 1]])
    (tmp_path / "trace.csv").write_text("time,batch,length\n0,1,2\n1,2,4\n2,1,2\n3,1,9\n")
    workload = make_workload(
        text_model, trace=tmp_path / "trace.csv", inputs=[tmp_path], rate=2, seconds=1.25
    )
    assert workload.arrivals.tolist() == [0, 0.5, 1]
    sent = [workload.samples[number]["ids"].tolist() for number in workload.order]
    assert sent == [[[5, 6]], [[5, 6, 7, 5]] * 2, [[5, 6]]]


def test_one_shape_sets_the_sizes_that_inputs_share(text_model):
    assert make_workload(text_model, shapes={"ids": (3, 5)}).samples[0]["mask"].shape == (3, 5)


def test_made_up_ids_cover_the_table_that_they_index(tmp_path):
    workload = make_workload(read_model(save_model(tmp_path, "lookup")), shapes={"ids": (1, 100)})
    assert set(workload.samples[0]["ids"].flat) == {0, 1, 2, 3}


def test_a_stack_of_samples_is_many_requests(affine, tmp_path):
    stack = np.arange(24, dtype=np.float32).reshape(3, 2, 4)
    np.save(tmp_path / "stack.npy", stack)
    workload = make_workload(affine, inputs=[tmp_path / "stack.npy"])
    np.testing.assert_array_equal([sample["x"] for sample in workload.samples], stack)


def test_a_saved_workload_comes_back_the_same_and_only_for_its_model(affine, text_model, tmp_path):
    workload, path = make_workload(affine, rate=50, seconds=2), tmp_path / "load.workload"
    save_workload(make_workload(affine, rate=1), path)
    save_workload(workload, path)
    loaded = load_workload(path, affine)
    assert (loaded.digest(), loaded.settings()) == (workload.digest(), workload.settings())
    with pytest.raises(ClinferError, match="another model"):
        load_workload(path, text_model)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ClinferError, match="cut short"):
        load_workload(path, affine)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rate": 0}, "--rate is 0"),
        ({"rate": float("nan")}, "--rate is nan"),
        ({"rate": 1e6, "seconds": 100}, "over 5,000,000 requests"),
        ({"rate": 5, "concurrency": 2}, "takes no --rate"),
        ({"shapes": {"z": (1, 4)}}, "no input 'z'"),
        ({"shapes": {"x": (10**11, 4)}}, "over 2.15 GB"),
        ({"tokens": 4}, "needs a decoder"),
        ({"inputs": ["absent.npz"]}, "Can't read"),
    ],
)
def test_impossible_workloads_are_refused(affine, arguments, message):
    with pytest.raises(ClinferError, match=message):
        make_workload(affine, **arguments)


def test_files_that_do_not_fit_the_model_are_named(affine, tmp_path):
    np.save(tmp_path / "doubles.npy", np.zeros((1, 4)))
    with pytest.raises(ClinferError, match=r"doubles.npy.*Save it as float32"):
        make_workload(affine, inputs=[tmp_path / "doubles.npy"])
    (tmp_path / "trace.csv").write_text("time,length\n0,1\n1,7\n")
    with pytest.raises(ClinferError, match=r"line 3.*no such size"):
        make_workload(affine, trace=tmp_path / "trace.csv")


def test_a_bundle_is_refused_since_no_reference_reads_it(affine, tmp_path):
    compile_bundle(affine.path, tmp_path / "affine.clinfer", device="cpu")
    with pytest.raises(ClinferError, match="no ONNX file"):
        read_model(tmp_path / "affine.clinfer")
