import pytest

from clinfer.assess.bench.model import read_model
from tests.serving.running import save_model


@pytest.fixture(scope="session")
def affine(tmp_path_factory):
    return read_model(save_model(tmp_path_factory.mktemp("bench"), "affine"))


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    graph = """(int64[n, words] ids, int64[n, words] mask) => (int64[n, words] y) { y = Mul(ids, mask) }"""
    return read_model(save_model(tmp_path_factory.mktemp("bench"), "text", graph))
