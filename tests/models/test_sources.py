import gzip
import io
import os
import pickle
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.compiler.graph import load_model
from clinfer.models.sources import fingerprint_weights, resolve_source, weights_match
from tests.compiler.graph.models import dense_layer, save_external


def zipped():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("data.pkl", b"")
    return archive.getvalue()


def test_every_form_of_one_model_has_one_digest(tmp_path):
    model, _ = dense_layer()
    model.doc_string = "several chunks long " * 300_000
    data = model.SerializeToString()
    path = tmp_path / "módel one.onnx"
    path.write_bytes(data)
    sources = [resolve_source(form) for form in (model, data, bytearray(data), path, str(path))]
    assert len({source.digest() for source in sources}) == 1
    assert all(source.read() == data for source in sources)


@pytest.mark.parametrize("place", [1, 2 << 20, (5 << 20) - 1])
def test_one_changed_byte_changes_the_digest(place):
    data = bytearray(b"\x08" * (5 << 20))
    before = resolve_source(data).digest()
    data[place] ^= 1
    assert resolve_source(data).digest() != before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\xef\xbb\xbfversion https://git-lfs.github.com/spec/v1\r\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (zipped(), "PyTorch"),
        (pickle.dumps({}), "pickle"),
        (gzip.compress(b"model", mtime=0), "compressed"),
        (b'\x08\x01\0\0\0\0\0\0{"weight": {}}', "safetensors"),
        (b'{"architectures": []}', "JSON"),
    ],
)
def test_a_file_of_another_kind_is_named_for_what_it_is(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ClinferError, match=cause) as caught:
        resolve_source(tmp_path / "model.onnx")
    assert "model.onnx" in str(caught.value)


def test_a_producer_named_like_a_signature_is_still_onnx():
    model, _ = dense_layer()
    model.producer_name = "TFL3"
    assert resolve_source(model).read()[4:8] == b"TFL3"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("absent.onnx", "does not exist"),
        ("a\0b", "Can't read"),
        ("https://example.invalid/model.onnx", "web address"),
        ("hf://owner", "names no repository"),
        (None, "not a NoneType"),
        (np.zeros(3), "not a ndarray"),
    ],
)
def test_what_names_no_model_is_refused(model, cause):
    with pytest.raises(ClinferError, match=cause):
        resolve_source(model)


def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ClinferError, match="not a regular file"):
        resolve_source(tmp_path / "pipe")


def test_a_file_replaced_after_it_was_hashed_is_not_read(tmp_path):
    path = save_external(dense_layer()[0], tmp_path / "model.onnx")
    source = resolve_source(path)
    path.write_bytes(dense_layer(1)[0].SerializeToString())
    with pytest.raises(ClinferError, match="changed on disk"):
        source.read()


def test_a_fingerprint_moves_with_the_model_and_tells_fine_tunes_apart(tmp_path):
    first, second = (
        resolve_source(save_external(dense_layer(seed)[0], tmp_path / str(seed) / "model.onnx"))
        for seed in (0, 1)
    )
    record = fingerprint_weights(first, load_model(first).external_files)
    shutil.move(tmp_path / "0", tmp_path / "moved")
    assert first.path is not None and not weights_match(first, record)
    moved = resolve_source(tmp_path / "moved" / "model.onnx")
    assert weights_match(moved, record)
    assert second.digest() == moved.digest() and not weights_match(second, record)
    assert not weights_match(resolve_source(moved.read()), record)


def test_a_hub_address_fetches_the_external_weights_too(tmp_path, monkeypatch):
    model, weights = dense_layer()
    save_external(model, tmp_path / "remote" / "onnx" / "model.onnx", "model.onnx_data")

    def download(repository, filename, revision):
        assert (repository, revision) == ("owner/repo", "v2")
        (tmp_path / "local" / "onnx").mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(tmp_path / "remote" / filename, tmp_path / "local" / filename))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    loaded = load_model(resolve_source("hf://owner/repo@v2/onnx/model.onnx"))
    np.testing.assert_array_equal(loaded.graph.initializers["w"].constant, weights)
    with pytest.raises(ClinferError, match=r"Can't fetch 'absent\.onnx' from 'owner/repo'"):
        resolve_source("hf://owner/repo@v2/absent.onnx")


def test_a_published_model_loads_from_the_hub():
    loaded = load_model(resolve_source("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"))
    assert [value.name for value in loaded.graph.inputs] == ["input_ids", "attention_mask", "token_type_ids"]


def test_finding_and_hashing_a_model_imports_no_onnx(tmp_path):
    path = save_external(dense_layer()[0], tmp_path / "model.onnx")
    program = (
        "import sys; from clinfer.models.sources import resolve_source;"
        "resolve_source(sys.argv[1]).digest();"
        "print([name for name in ('onnx',) if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True).strip() == "[]"
