import numpy as np
import pytest

from benchmarks.accuracy import perplexity
from benchmarks.catalog import Case
from benchmarks.files import make_file, model_path
from benchmarks.quantisers import to_four_bits
from benchmarks.references import onnxruntime_session


def test_a_product_in_four_bits_is_near_the_float_one(tmp_path):
    case = Case("product", length=64)
    make_file(case, tmp_path, offline=True)
    paths = model_path(case, tmp_path), tmp_path / "q4.onnx"
    to_four_bits(*paths)
    exact, rounded = (onnxruntime_session(path).run(None, case.feeds())[0].astype(float) for path in paths)
    assert 0.05 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1
    assert paths[1].stat().st_size < paths[0].stat().st_size / 3


@pytest.mark.parametrize("model", ["products-q4", "products-fp16"])
def test_eight_products_in_a_row_keep_their_values_near_one(tmp_path, model):
    case = Case(model, batch=4, length=512)
    make_file(case, tmp_path, offline=True)
    (rows,) = onnxruntime_session(model_path(case, tmp_path)).run(None, case.feeds())
    assert 0.7 < rows.astype(float).std() < 1.4


def test_perplexity_scores_each_token_by_the_logits_before_it():
    logits = np.log([[[0.5, 0.5], [0.875, 0.125], [0.99, 0.01]]]) + 3
    assert perplexity(logits, np.array([[0, 0, 1]])) == pytest.approx(4)
