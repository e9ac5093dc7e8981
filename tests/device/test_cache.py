import os

import pytest

from clinfer import ClinferError
from clinfer.device import cache
from tests.device.rig import run_python, start_python


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("size", [0, 5, 1 << 20, (3 << 20) + 1])
def test_an_entry_comes_back_as_written(size):
    payload = os.urandom(size)
    cache.write("plans", "key", [payload[:3], memoryview(payload)[3:]])
    assert cache.read("plans", "key") == payload
    assert cache.read("plans", "other") is None


def test_keys_tell_where_parts_end():
    assert cache.cache_key("ab", "c") != cache.cache_key("a", "bc")


@pytest.mark.parametrize("size", [100, 3 << 20])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data + b"x",
        lambda data: bytes(len(data)),
        lambda data: data[:50] + bytes([data[50] ^ 1]) + data[51:],
    ],
)
def test_a_damaged_entry_is_a_miss(folder, damage, size):
    cache.write("plans", "key", [os.urandom(size)])
    (path,) = files(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("plans", "key") is None


@pytest.mark.parametrize("size", [4 << 20, (4 << 20) + 1])
def test_each_span_of_a_large_entry_is_checked(folder, monkeypatch, size):
    monkeypatch.setattr(cache, "_SPAN", 1 << 20)
    payload = os.urandom(size)
    cache.write("plans", "key", [payload[:3], b"", payload[3:]])
    assert cache.read("plans", "key") == payload
    (path,) = files(folder)
    whole = path.read_bytes()
    for place in (*range(0, size, 1 << 20), size - 1):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert cache.read("plans", "key") is None


def test_an_entry_under_the_wrong_name_is_a_miss(folder):
    cache.write("plans", "one", [b"payload"])
    (path,) = files(folder)
    path.rename(path.with_stem("two"))
    assert cache.read("plans", "two") is None


def test_a_view_outlives_its_entry_and_cannot_change_it():
    cache.write("plans", "key", [bytes(2 << 20)])
    view = cache.read("plans", "key")
    view[0] = 1
    assert cache.read("plans", "key")[0] == 0
    cache.write("plans", "key", [b"new"])
    cache.clear()
    assert (view[0], view[-1]) == (1, 0)


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file, so that even root can't make the folder")
    cache.write("plans", "key", [b"payload"])
    assert cache.read("plans", "key") is None
    assert cache.usage()["bytes"] == 0


def test_a_full_disk_keeps_the_old_entry_and_leaves_nothing_behind(folder):
    cache.write("plans", "key", [b"old"])
    run_python("""
        import resource
        from clinfer.device import cache
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        cache.write("plans", "key", [bytes(2000)])
        cache.write("plans", "key", [bytes(1 << 20)])
    """)
    assert cache.read("plans", "key") == b"old"
    assert len(files(folder)) == 1


def test_a_writer_killed_midway_keeps_the_old_entry_and_its_remains_are_swept(folder):
    cache.write("plans", "key", [b"old"])
    writer = start_python("""
        import os
        from clinfer.device import cache
        def chunks():
            yield bytes(1 << 20)
            os.kill(os.getpid(), 9)
        cache.write("plans", "key", chunks())
    """)
    writer.communicate()
    assert writer.returncode == -9
    assert cache.read("plans", "key") == b"old"
    (remains,) = folder.rglob("*.partial")
    os.utime(remains, (0, 0))
    run_python("from clinfer.device import cache; cache.write('plans', 'next', [b''])")
    assert not remains.exists()


def test_the_least_recently_used_go_first_and_tuning_never(folder, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", "35K")
    for kind, key in [("tuning", "oldest"), ("plans", "used"), ("plans", "idle"), ("programs", "recent")]:
        cache.write(kind, key, [bytes(10_000)])
        os.utime(next(folder.rglob(f"{key}.*")), (len(files(folder)),) * 2)
    cache.read("plans", "used")
    cache.write("plans", "new", [bytes(10_000)])
    cache.write("plans", "too-large", [bytes(50_000)])
    assert {path.stem for path in files(folder)} == {"oldest", "used", "recent", "new"}


def test_clearing_spares_tuning_unless_asked_and_other_files_always(folder):
    cache.write("tuning", "key", [b"minutes of work"])
    cache.write("plans", "key", [b"seconds of work"])
    (folder / "plans" / "notes.txt").write_text("mine")
    assert [entry.kind for entry in cache.clear()] == ["plans"]
    assert [entry.kind for entry in cache.clear(tuning=True)] == ["tuning"]
    assert [path.name for path in files(folder)] == ["notes.txt"]


@pytest.mark.parametrize(
    ("text", "size"), [("4G", 4 << 30), ("1.5 MiB", 3 << 19), ("500mb", 500_000_000), ("0", 0)]
)
def test_the_limit_takes_units(monkeypatch, text, size):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", text)
    assert cache.size_limit() == size


def test_a_limit_that_is_no_size_is_named(monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", "plenty")
    with pytest.raises(ClinferError, match="CLINFER_CACHE_LIMIT"):
        cache.write("plans", "key", [b""])
