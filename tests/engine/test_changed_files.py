"""A session answers with the model that it opened, or fails naming the file."""

import os
import re
import shutil

import numpy as np
import onnx
import pytest

import clinfer
from clinfer import ClinferError, ort
from clinfer.device import cache
from clinfer.engine.plans import Plans, Recipe
from clinfer.models import sources
from clinfer.models.sources import ModelChanged, resolve_source
from clinfer.runtime.signature import general
from clinfer.tools import bundles
from tests.compiler.graph.models import parse, save_external
from tests.device.rig import run_python

pytestmark = [
    pytest.mark.filterwarnings("ignore::clinfer.ClinferWarning"),
    pytest.mark.usefixtures("own_plans"),
]

FILES = {"inside": "m.onnx", "external": "m.data", "bundle": "m.clinfer"}  # where the weights are


@pytest.fixture
def own_plans(tmp_path, monkeypatch):
    """Kernels stay shared."""
    entry_path = cache._entry_path
    monkeypatch.setenv("CLINFER_DEVICE", "cpu")
    monkeypatch.setattr(
        cache,
        "_entry_path",
        lambda kind, key, root: entry_path(kind, key, tmp_path if kind == "plans" else root),
    )


def scaling(factor, width=64):
    """Each value of `axes` needs a plan of its own."""
    text = f"""g (float[2,{width}] x, int64[1] axes) => (float[?,?] y) {{
        p = MatMul(x, w)  y = ReduceMax(p, axes) }}"""
    return parse(text, '"": 18', w=factor * np.eye(width, dtype=np.float32))


def feeds(axis, width=64):
    return {"x": np.ones((2, width), np.float32), "axes": np.array([axis])}


def factor_of(session, axis, width=64):
    (factor,) = np.unique(session.run(None, feeds(axis, width))[0])
    return factor


def save(folder, form, factor):
    folder.mkdir()
    if form == "inside":
        onnx.save(scaling(factor), folder / "m.onnx")
    else:
        save_external(scaling(factor), folder / "m.onnx", "m.data")
    if form != "bundle":
        return folder / "m.onnx"
    bundles.compile_bundle(folder / "m.onnx", folder / "m.clinfer", examples=[feeds(0)])
    return folder / "m.clinfer"


def replace(path, content):
    path.with_name("next").write_bytes(content)
    path.with_name("next").replace(path)


def overwrite(path, content):
    """As `cp -p` does."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(path, content):
    path.write_bytes(b"")


def remove(path, content):
    path.unlink()


each_form = pytest.mark.parametrize("form", FILES)
each_change = pytest.mark.parametrize("change", [replace, overwrite, truncate, remove])


def deploy(tmp_path, form, change, factor=2):
    save(tmp_path / "new", form, factor)
    change(tmp_path / "live" / FILES[form], (tmp_path / "new" / FILES[form]).read_bytes())


def assert_first_or_named(answer, form):
    try:
        assert answer() == 1
    except ClinferError as error:
        assert f"live/{FILES[form]}" in str(error)


@each_form
@each_change
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_later_plan_never_has_other_weights_and_the_cache_stays_true(tmp_path, form, change, is_warm):
    path = save(tmp_path / "live", form, 1)
    shutil.copytree(tmp_path / "live", tmp_path / "kept")
    if is_warm:
        factor_of(clinfer.InferenceSession(path), 0)
    session = clinfer.InferenceSession(path)
    assert factor_of(session, 0) == 1
    deploy(tmp_path, form, change)
    assert_first_or_named(lambda: factor_of(session, 1), form)
    assert factor_of(session, 0) == 1
    assert factor_of(clinfer.InferenceSession(tmp_path / "kept" / path.name), 1) == 1
    if change in (replace, overwrite):
        assert factor_of(clinfer.InferenceSession(path), 1) == 2


@pytest.mark.parametrize("form", ["inside", "external"])
def test_the_same_content_deployed_again_is_no_change(tmp_path, form):
    path = save(tmp_path / "live", form, 1)
    clinfer.InferenceSession(path)
    session = clinfer.InferenceSession(path)
    deploy(tmp_path, form, replace, factor=1)
    assert factor_of(session, 1) == 1


@pytest.mark.parametrize("form", ["inside", "external"])
def test_a_change_that_no_date_shows_is_noticed(tmp_path, form, cpu_device, monkeypatch):
    monkeypatch.setattr(sources, "_stamp", lambda stream: ())
    plans = Plans(
        resolve_source(save(tmp_path / "live", form, 1)), cpu_device, Recipe("fp32", fallback=False)
    )
    plans.forget_model()
    deploy(tmp_path, form, overwrite)
    with pytest.raises(ModelChanged, match=FILES[form]):
        plans.get(general(plans.description.inputs), plans.precautions)


def test_large_external_weights_that_are_truncated_do_not_end_the_process(tmp_path):
    save_external(scaling(1, 2048), tmp_path / "m.onnx", "m.data")
    run_python(f"""
        import numpy as np, clinfer
        session = clinfer.InferenceSession({str(tmp_path / "m.onnx")!r})
        open({str(tmp_path / "m.data")!r}, "wb").close()
        try:
            (y,) = session.run(None, {{"x": np.ones((2, 2048), "f"), "axes": np.array([1])}})
            assert y.tolist() == [[1], [1]]
        except clinfer.ClinferError as error:
            assert "m.data" in str(error)
    """)


@each_form
@each_change
@pytest.mark.parametrize("hands_over", [False, True])
def test_the_first_run_of_clinfer_ort_has_the_model_that_was_opened(tmp_path, form, change, hands_over):
    session = ort.InferenceSession(save(tmp_path / "live", form, 1))
    deploy(tmp_path, form, change)
    if hands_over and form != "bundle":
        assert_first_or_named(lambda: factor_of(session._engine.hand_over("A test."), 1), form)
    elif form != "external" and change in (replace, remove):
        assert factor_of(session, 1) == 1
    else:
        assert_first_or_named(lambda: factor_of(session, 1), form)


@pytest.mark.parametrize("form", ["inside", "external"])
def test_no_bundle_is_made_of_one_models_plans_and_anothers_weights(tmp_path, form, monkeypatch):
    path, export = save(tmp_path / "live", form, 1), bundles.export_binaries

    def export_slowly(*arguments):
        deploy(tmp_path, form, replace)
        return export(*arguments)

    monkeypatch.setattr(bundles, "export_binaries", export_slowly)
    with pytest.raises(ModelChanged, match=FILES[form]):
        bundles.compile_bundle(path, tmp_path / "out.clinfer", examples=[feeds(0)])
    assert not list(tmp_path.glob("*out.clinfer*"))


@each_change
def test_a_cached_plan_that_is_in_use_is_kept_or_named(tmp_path, change):
    model = scaling(1, 1024)
    factor_of(clinfer.InferenceSession(model), 1, 1024)
    session = clinfer.InferenceSession(model)
    assert factor_of(session, 1, 1024) == 1
    entry = max((tmp_path / "plans").iterdir(), key=os.path.getsize)
    entry.write_bytes(entry.read_bytes())  # as a copy of the cache over itself does
    assert factor_of(session, 1, 1024) == 1
    if change in (replace, remove):
        change(entry, bytes(entry.stat().st_size))
        assert factor_of(session, 1, 1024) == 1
    else:
        entry.write_bytes(bytes(entry.stat().st_size if change is overwrite else 0))
        with pytest.raises(ClinferError, match=re.escape(entry.name)):
            factor_of(session, 1, 1024)
        assert factor_of(clinfer.InferenceSession(model), 1, 1024) == 1
