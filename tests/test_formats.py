import json

import pytest

from clinfer import ClinferError
from clinfer.formats import Format

NOTE = Format("note", 1, "a note", "clinfer note")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_document_is_read_however_it_was_saved(tmp_path, encoding):
    document = {**NOTE.header, "text": "é"}
    (tmp_path / "note.json").write_text(json.dumps(document, ensure_ascii=False), encoding)
    assert NOTE.read(tmp_path / "note.json") == document


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON.*`clinfer note`"),
        ("[]", "is not a note"),
        ('{"format": "other", "version": 1}', "is not a note"),
        ('{"format": "note", "version": 2}', "version 2, and this clinfer reads version 1"),
    ],
)
def test_any_other_is_refused_with_the_cause(text, message):
    with pytest.raises(ClinferError, match=message):
        NOTE.parse(text, "'note.json'")
