import io
import zipfile

import ml_dtypes
import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.compiler.describe import describe
from clinfer.compiler.graph import load_model
from clinfer.models.sources import resolve_source
from clinfer.tools.feeds import complete_inputs, read_inputs
from tests.small_models import dense, parse_model

X = np.arange(16, dtype=np.float32).reshape(2, 8)
TOKENS = parse_model(
    "int64[batch, n] ids, int32[batch, n] kinds, int64[batch, n] mask, float[50, 4] Words, float[1, 4] Kinds",
    """same = Identity(ids) a = Gather(Words, same) b = Gather(Kinds, kinds) y = Add(a, b)
    z = Cast<to = 1>(mask)""",
    "y, z",
)


def feeds_for(model, *texts, **sizes):
    source = resolve_source(model)
    loaded = load_model(source)
    return complete_inputs(describe(source, loaded).inputs, read_inputs(texts), sizes, lambda: loaded)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def zipped(entries):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, contents in entries.items():
            archive.writestr(name, contents)
    return file.getvalue()


def header_only(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header)


def test_made_up_integers_fit_the_tables_that_they_index():
    arrays = feeds_for(TOKENS, batch=3).arrays
    assert {array.shape for array in arrays.values()} == {(3, 128)}
    assert (arrays["ids"].min(), arrays["ids"].max()) == (0, 49)
    assert not arrays["kinds"].any() and arrays["kinds"].dtype == np.int32
    assert (arrays["mask"] == 1).all()


def test_inputs_that_are_left_out_take_the_sizes_of_those_given(tmp_path):
    np.save(tmp_path / "ids.npy", np.zeros((2, 5), np.int64))
    feeds = feeds_for(TOKENS, tmp_path / "ids.npy")
    assert feeds.made_up == ("kinds", "mask")
    assert feeds.arrays["mask"].shape == (2, 5)


GOOD_FILES = {
    "any name.npy": saved(np.save, X),
    "lr=0.1.npy": saved(np.save, X),
    "fortran.npy": saved(np.save, np.asfortranarray(X)),
    "big_endian.npy": saved(np.save, X.astype(">f4")),
    "positional.npz": saved(np.savez, X),
    "COMPRESSED.NPZ": saved(np.savez_compressed, x=X),
    "really_npz.npy": saved(np.savez, x=X),
    "from_a_mac.zip": zipped({"x.npy": saved(np.save, X), "__MACOSX/._x.npy": b"\0\5"}),
}
BAD_FILES = {
    "empty.npy": (b"", "is empty"),
    "table.csv": (b"1,2,3\n", "not an .npy or .npz"),
    "pointer.npy": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.npy": (saved(np.save, X)[:-9], "cut short"),
    "cut_header.npy": (saved(np.save, X)[:20], "cut short"),
    "cut.npz": (saved(np.savez, x=X)[:-30], "cut short"),
    "dict.npy": (saved(np.save, {"x": X}), "pickled"),
    "dict.npz": (saved(np.savez, {"x": X}), "pickled"),
    "checkpoint.pt": (zipped({"archive/data.pkl": b""}), "holds no arrays"),
    "huge.npy": (header_only((1 << 40, 8)), "past the limit"),
    "misnamed.npz": (saved(np.savez, image=X), r"no input 'image'.*\['x'\]"),
}


@pytest.mark.parametrize("name", GOOD_FILES)
def test_a_file_is_read_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(GOOD_FILES[name])
    for text in (tmp_path / name, f"x={tmp_path / name}"):
        (array,) = feeds_for(dense(), text).arrays.values()
        assert np.array_equal(array, X) and array.dtype == np.float32


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, name):
    contents, cause = BAD_FILES[name]
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ClinferError, match=cause) as error:
        feeds_for(dense(), tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize("name", ["fortran.npy", "COMPRESSED.NPZ"])
def test_damage_to_any_byte_is_either_harmless_or_a_clinfer_error(tmp_path, name):
    refused = 0
    for place in range(len(GOOD_FILES[name])):
        for flipped in (0x01, 0x5A):
            damaged = bytearray(GOOD_FILES[name])
            damaged[place] ^= flipped
            (tmp_path / name).write_bytes(damaged)
            try:
                read_inputs([tmp_path / name])
            except ClinferError:
                refused += 1
    assert refused > 100


def test_bfloat16_comes_back_from_the_raw_bytes_that_numpy_saves(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(ml_dtypes.bfloat16))
    array = feeds_for(parse_model("bfloat16[2, 8] x", "y = Identity(x)"), tmp_path / "x.npy").arrays["x"]
    assert np.array_equal(array.astype(np.float32), X)


def test_mistakes_in_the_arguments_are_named(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    for texts, sizes, cause in [
        ([tmp_path / "absent.npy"], {}, "No such file"),
        ([tmp_path], {}, "directory"),
        ([path, path], {}, "given twice"),
        ([path], {"n": 3}, "makes n 2, not 3"),
        ([], {"batch": 3}, r"no open size named 'batch'.*\['n'\]"),
        ([], {"n": 10**11}, "past the limit"),
    ]:
        with pytest.raises(ClinferError, match=cause):
            feeds_for(dense(), *texts, **sizes)
