"""Logs as the agent writes them beside a GPU, which a test machine may lack."""

import json

import pytest

from clinfer.assess.profile.agent_logs import read_samples
from clinfer.assess.profile.spans import Kind


@pytest.mark.parametrize(
    ("expression", "state", "kind"),
    [
        ("float(there[0, 0])", "native", Kind.GPU),
        ("there @ there", "native", Kind.GPU),
        ("stream.synchronize()", "blocked", Kind.GPU),
        ("there @ there", "python", Kind.INTERPRETER),
        ("here @ here", "native", Kind.NUMERIC),
        ("time.sleep(1)", "blocked", Kind.IO),
    ],
)
def test_a_long_call_on_a_gpus_array_is_a_wait_and_a_short_one_a_launch(tmp_path, expression, state, kind):
    (tmp_path / "app.py").write_text(expression)
    stack = {
        "stack": 0,
        "frames": [[str(tmp_path / "app.py"), "<module>", 1]],
        "position": [1, 1, 0, len(expression)],
        "arrays": {"there": [2, 0, True], "here": [2, 1 << 20, False]},
    }
    records = [
        {"process": 7},
        {"gpu": True},
        stack,
        {"start": 0, "end": 1, "samples": 1, "threads": [[7, 0, state]]},
    ]
    (tmp_path / "7.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [span.activity.kind for span in read_samples(tmp_path, 7, {}).spans] == [kind]
