import json

import pytest

from clinfer.errors import ClinferError
from clinfer.models.folders import name_of
from clinfer.models.sources import resolve_source
from tests.models.hub import serving_hub

MODEL = b"\x08\x09 as much as is read of it here"


def builder(filename, **more):
    return json.dumps({"model": {"decoder": {"filename": filename}, **more}}).encode()


@pytest.fixture(params=["folder", "repository", "folder in a repository"])
def publish(request, tmp_path, monkeypatch):
    def on_disk(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content)
        return str(tmp_path)

    def on_the_hub(files):
        inner = "" if request.param == "repository" else "int4-v1.5/"
        served.update({f"main/{inner}{name}": content for name, content in files.items()})
        listed = [inner + name for name in files]
        monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: listed)
        return f"hf://owner/repo/{inner}".rstrip("/")

    with serving_hub(monkeypatch, tmp_path / "cache") as served:
        yield on_disk if request.param == "folder" else on_the_hub


@pytest.mark.parametrize(
    "files",
    [
        {"onnx/model.onnx": MODEL, "onnx/model_q4.onnx": MODEL},
        {"onnx/only.onnx": MODEL, "config.json": b"{}"},
        {"built.onnx": MODEL, "model.onnx": MODEL, "genai_config.json": builder("built.onnx")},
        {"decoder_model_merged.onnx": MODEL, "decoder_model.onnx": MODEL},
    ],
)
def test_a_folder_stands_for_its_model(publish, files):
    place, first = publish(files), next(iter(files))
    source = resolve_source(place)
    assert source.label == f"{place}/{first}" and source.read() == MODEL


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model.safetensors": b"x"}, r"no \.onnx file"),
        ({"a.onnx": MODEL, "b.onnx": MODEL}, r"2 \.onnx files.*/a\.onnx"),
        ({"encoder_model.onnx": MODEL, "decoder_model_merged.onnx": MODEL}, r"Whisper and T5.*clinfer\.ort"),
        ({"genai_config.json": builder("a.onnx", encoder={"filename": "b.onnx"})}, r"clinfer\.ort"),
        ({"genai_config.json": builder("../other.onnx")}, "no file in its folder"),
    ],
)
def test_a_folder_without_one_model_says_what_it_has(publish, files, cause):
    with pytest.raises(ClinferError, match=cause):
        resolve_source(publish(files))


def test_a_folder_keeps_the_dots_of_its_name(tmp_path):
    (folder := tmp_path / "chat-0.5B").mkdir()
    places = [f"{folder}/", "hf://owner/chat-0.5B@refs/pr/1", "hf://owner/repo/chat-0.5B", "a/chat-0.5B.onnx"]
    assert {name_of(place) for place in places} == {"chat-0.5B"}
