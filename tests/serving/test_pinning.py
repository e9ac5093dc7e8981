import os

import pytest

from clinfer import ClinferError
from clinfer.serving.pinning import ModelChanged, ModelFiles, Pin
from tests.serving.running import GRAPHS, save_model


def test_a_model_is_known_by_its_content_and_not_by_its_date(tmp_path):
    path, pin = save_model(tmp_path, "affine"), Pin()
    pin.check(ModelFiles(str(path)).fingerprint)
    pin.check(ModelFiles(str(save_model(tmp_path, "affine"))).fingerprint)
    before = path.stat()
    save_model(tmp_path, "affine", GRAPHS["affine"].replace("{2}", "{3}"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    with pytest.raises(ModelChanged, match=r"'affine\.onnx' has changed"):
        pin.check(ModelFiles(str(path)).fingerprint)


def test_a_file_replaced_between_hashing_and_loading_is_noticed(tmp_path):
    files = ModelFiles(str(save_model(tmp_path, "affine")))
    save_model(tmp_path, "centred").replace(tmp_path / "affine.onnx")
    with pytest.raises(ClinferError, match="changed while the model was loading"):
        files.check_untouched()
