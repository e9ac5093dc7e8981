import numpy as np
import onnx
import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.files import read_json_object, read_text
from clinfer.models.hub import fetch, fetch_if_present
from tests.models.hub import serving_hub
from tests.vision.models import model_from

WESTERN = ["", "cat\ndog\n", "café", "€ 5\n“½”\n", "ÉTÉ,Öl\n", "µs;°C\n", "a\xa0b\n" * 2000 + "où"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_alike_however_short_and_however_it_was_saved(tmp_path, encoding, line_end):
    for text in WESTERN + ["✓,5\n", "猫\n犬\n", "a\ufeffb"] * (encoding != "cp1252"):
        (tmp_path / "a.txt").write_text(text, encoding, newline=line_end)
        assert read_text(tmp_path / "a.txt") == text


def test_bytes_that_are_no_text_are_refused_by_name(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"\x81\x8d")
    with pytest.raises(ClinferError, match=r"a\.txt.*Save it as UTF-8"):
        read_text(tmp_path / "a.txt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_keeps_every_character_of_its_strings(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{"\ufeffa": "é\ufeff", "size": 224.0}', encoding)
    assert repr(read_json_object(tmp_path / "a.json")) == repr({"\ufeffa": "é\ufeff", "size": 224})


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1", "refs%2Fpr%2F1", "refs/convert/onnx"])
def test_a_revision_may_hold_slashes(monkeypatch, tmp_path, revision):
    with serving_hub(monkeypatch, tmp_path) as files:
        files[f"{revision.replace('%2F', '/')}/onnx/b.txt"] = b"found"
        assert fetch(f"hf://owner/repo@{revision}/onnx/a.onnx", "b.txt").read_bytes() == b"found"


@pytest.mark.parametrize("is_mirror", [False, True])
@pytest.mark.parametrize("status", [401, 403, 429, 503])
def test_only_a_404_means_that_there_is_no_such_file(monkeypatch, tmp_path, is_mirror, status):
    with serving_hub(monkeypatch, tmp_path, is_mirror=is_mirror) as files:
        files["main/a.json"] = status
        assert fetch_if_present("hf://owner/repo/b.json") is None
        with pytest.raises(ClinferError, match=rf"(?s)a\.json.*{status}"):
            fetch_if_present("hf://owner/repo/a.json")


def test_without_the_hub_what_it_last_said_holds(monkeypatch, tmp_path):
    with serving_hub(monkeypatch, tmp_path) as files:
        files["main/a.json"] = b"{}"
        addresses = "hf://owner/repo/a.json", "hf://owner/repo/b.json"
        before = [*map(fetch_if_present, addresses)]
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert [*map(fetch_if_present, addresses)] == before and before[1] is None
        with pytest.raises(ClinferError, match=r"Can't fetch 'c\.json'"):
            fetch_if_present("hf://owner/repo/c.json")


def test_weights_that_the_hub_failed_to_give_are_not_called_missing(monkeypatch, tmp_path):
    model = model_from("(float[9] x) => (float[9] y) { y = Add(x, w) }", w=np.ones(9, np.float32))
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, location="a.data", size_threshold=0)
    with serving_hub(monkeypatch, tmp_path / "cache") as files:
        files |= {"main/a.onnx": (tmp_path / "a.onnx").read_bytes(), "main/a.data": 429}
        with pytest.raises(ClinferError, match=r"a\.data.*429"):
            InferenceSession("hf://owner/repo/a.onnx", device="cpu")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_what_a_text_says_about_encodings_does_not_change_its_reading(tmp_path, encoding):
    for text in "# coding: cp1252\né", "# coding: utf-8\né", "\x1b[1mé":
        (tmp_path / "a.txt").write_text(text, encoding)
        assert read_text(tmp_path / "a.txt") == text


def test_json_in_a_code_page_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "a.json").write_text('{"a": "é"}', "cp1252")
    with pytest.raises(ClinferError, match=r"a\.json.*Save it as UTF-8"):
        read_json_object(tmp_path / "a.json")
