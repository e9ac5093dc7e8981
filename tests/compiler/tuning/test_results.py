import json

import pytest

from clinfer import ClinferError
from clinfer.compiler.tuning import results

FOUND = {"product": {"64": "cpu-product tile_rows=2"}}
SOUND = {"format": "clinfer-tuning", "version": 1, "identity": "elsewhere", "results": FOUND}


pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_exported_results_join_those_of_a_like_machine(cpu_device, tmp_path, monkeypatch, encoding):
    results.store(cpu_device, FOUND)
    path = tmp_path / "results.json"
    assert results.export_results(cpu_device, path) == 1
    path.write_text(path.read_text(), encoding, newline="\r\n")
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path / "other"))
    results.store(cpu_device, {"product": {"8": "own"}})
    assert results.import_results(path) == 1
    assert results.load(cpu_device) == {"product": {"8": "own", **FOUND["product"]}}


def test_results_from_another_device_are_not_used(cpu_device, tmp_path):
    (tmp_path / "results.json").write_text(json.dumps(SOUND))
    results.import_results(tmp_path / "results.json")
    assert results.load(cpu_device) == {}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(SOUND)[:-5], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a file of tuning results"),
        (json.dumps(SOUND | {"version": 2}), "Upgrade"),
        (json.dumps(SOUND | {"results": {"product": {"many": "x"}}}), "damaged"),
        (json.dumps(SOUND | {"results": {"product": {"9" * 5000: "x"}}}), "damaged"),
    ],
    ids=["cut", "deep", "other", "newer", "not_a_number", "huge_number"],
)
def test_a_bad_file_is_refused(tmp_path, text, cause):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ClinferError, match=cause):
        results.import_results(tmp_path / "results.json")
