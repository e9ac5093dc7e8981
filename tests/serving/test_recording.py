import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.serving.recording import Recorder


@pytest.mark.parametrize(
    "text", ['{"version":"1.0","model":{}}', '{"version": 1, "source": "a", "frame": 0}\n']
)
def test_other_json_is_not_added_to(tmp_path, text):
    (path := tmp_path / "mine.json").write_text(text)
    with pytest.raises(ClinferError, match="no recorded trace"):
        Recorder(path)
    assert path.read_text() == text


def test_a_restart_adds_to_its_trace(tmp_path):
    for arrived in 1.5, 2.5:
        recorder = Recorder(tmp_path / "trace.jsonl")
        recorder.write("m", {"x": np.zeros(2)}, arrived)
        recorder.close()
    assert len((tmp_path / "trace.jsonl").read_text().splitlines()) == 2
