import pytest

from clinfer import ClinferError
from clinfer.storage.files import read_json_object, read_text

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
