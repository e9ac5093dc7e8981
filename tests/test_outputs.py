import json
import os

import pytest

from clinfer.errors import ClinferError
from clinfer.outputs import check_outputs, json_kind, replacing, write_json

NOTE = json_kind("a note", format="note")
EARLIER, LATER = {"format": "note", "number": 1}, {"format": "note", "number": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "note.json"


@pytest.mark.parametrize("content", [None, b"", json.dumps(EARLIER).encode()])
def test_an_output_takes_the_place_of_nothing_or_of_its_own_kind(path, content):
    if content is not None:
        path.write_bytes(content)
    write_json(path, NOTE, LATER)
    assert json.loads(path.read_bytes()) == LATER
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("content", [b"\x08\x07\x12\xff", b"[1]", b'{"format": "other"}', b"[" * 5000])
def test_any_other_file_is_kept(path, content):
    path.write_bytes(content)
    with pytest.raises(ClinferError, match="is not a note"):
        write_json(path, NOTE, LATER)
    assert path.read_bytes() == content


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_kept_under_any_name_even_if_it_is_of_the_kind(path, link):
    write_json(path, NOTE, EARLIER)
    link(path, path.with_name("alias"))
    with pytest.raises(ClinferError, match="is an input"):
        check_outputs({"-o": (path, NOTE)}, [None, "rtsp://camera/1", path.with_name("alias")])


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left on device"), ClinferError)],
)
def test_a_write_that_fails_leaves_the_earlier_output_and_nothing_else(path, failure, raised):
    write_json(path, NOTE, EARLIER)
    with pytest.raises(raised), replacing(path, NOTE) as partial:
        partial.write_text("{")
        raise failure
    assert json.loads(path.read_bytes()) == EARLIER
    assert os.listdir(path.parent) == [path.name]


def test_a_link_stays_a_link_and_a_private_file_stays_private(path):
    write_json(path, NOTE, EARLIER)
    path.chmod(0o600)
    link = path.with_name("latest.json")
    link.symlink_to(path)
    write_json(link, NOTE, LATER)
    assert link.is_symlink() and json.loads(path.read_bytes()) == LATER
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_json(path, NOTE, LATER)
        assert json.loads(reader.read()) == LATER
    assert path.is_fifo()


def test_two_flags_cannot_name_one_file(path):
    with pytest.raises(ClinferError, match="-o and --html name the same file"):
        check_outputs({"-o": (path, NOTE), "--other": (None, NOTE), "--html": (path, NOTE)})
