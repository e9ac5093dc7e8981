import pytest

from clinfer import ClinferError
from clinfer.device import cache, verdicts
from tests.device.rig import run_python


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_clearing_the_cache_keeps_them():
    verdicts.store("device", ["wrong"])
    cache.write(cache.KEPT_KIND, "tuned", [b"{}"])
    assert [entry.path.stem for entry in cache.clear(tuning=True)] == ["tuned"]
    assert (verdicts.load("device"), verdicts.load("another")) == (("wrong",), ())


def test_those_of_the_first_release_are_read_and_kept():
    record = b'{"version": 1, "variants": ["first", "second"]}'
    cache.write("tuning", cache.cache_key("avoided", "device"), [record])
    cache.clear(tuning=True)
    assert verdicts.load("device") == ("first", "second")


def test_they_reach_later_processes_though_the_cache_cannot_be_written(tmp_path):
    (tmp_path / "cache").write_text("a file, so that even root can't make the folder")
    verdicts.store("device", ["wrong"])
    run_python("from clinfer.device import verdicts; assert verdicts.load('device') == ('wrong',)")
    (tmp_path / "cache").unlink()
    verdicts.store("device", [])
    assert verdicts.load("device") == ()


def test_it_is_an_error_if_they_can_be_kept_nowhere(tmp_path):
    for name in ("cache", "state"):
        (tmp_path / name).touch()
    verdicts.store("device", [])
    with pytest.raises(ClinferError, match=r"will still be used: wrong.*CLINFER_CACHE_DIR"):
        verdicts.store("device", ["wrong"])
