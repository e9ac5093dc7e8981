import json

import numpy as np
import pytest

from clinfer import ClinferError
from clinfer.generation.embedding import Embedder, is_encoder
from clinfer.generation.vocabulary import load_vocabulary
from clinfer.tools.tensors import TensorSpec
from tests.generation.models import byte_tokenizer, save_pooling

INPUTS = [TensorSpec(name, np.dtype(np.int64), ("n", "length")) for name in ("input_ids", "attention_mask")]
ROWS = np.array([[[1, 8], [4, 2], [7, 2], [99, 99]]], np.float32)  # the last is padding


def outputs(*names):
    return [TensorSpec(name, np.dtype(np.float32), ()) for name in names]


def embedder(folder, *further_outputs):
    return Embedder(load_vocabulary(str(folder)), INPUTS, outputs("last_hidden_state", *further_outputs))


def vector(folder):
    return embedder(folder).vector({"last_hidden_state": ROWS}, 0, 3).tolist()


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [1, 8]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, [7, 8, 4, 4]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, [12 / 3**0.5] * 2),
        ({"pooling_mode_weightedmean_tokens": True}, [5, 3]),
        ({"pooling_mode_lasttoken": True}, [7, 2]),
        ({"pooling_mode": "mean"}, [4, 4]),
    ],
)
def test_rows_are_pooled_as_the_files_say(tmp_path, pooling, expected):
    save_pooling(tmp_path, pooling)
    assert vector(tmp_path) == pytest.approx(expected)


def test_without_files_the_mean_is_normalised(tmp_path):
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    assert vector(tmp_path) == pytest.approx([0.5**0.5] * 2)


def test_a_default_prompt_is_read_and_may_be_left_out_of_the_mean(tmp_path):
    save_pooling(tmp_path, {"pooling_mode": "mean", "include_prompt": False})
    prompts = {"prompts": {"query": "?"}, "default_prompt_name": "query"}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    (tmp_path / "sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert embedder(tmp_path).encode("AB") == byte_tokenizer().encode("?ab").ids
    assert vector(tmp_path) == [5.5, 2]


def test_a_step_that_is_not_in_the_export_is_refused(tmp_path):
    save_pooling(tmp_path, {"pooling_mode": "mean"}, "Dense")
    with pytest.raises(ClinferError, match="Dense"):
        embedder(tmp_path)
    whole = embedder(tmp_path, "sentence_embedding")
    assert whole.vector({"sentence_embedding": ROWS[0]}, 1, 3).tolist() == [4, 2]


def test_texts_of_like_length_share_a_batch_unless_rows_must_be_alone(tmp_path):
    save_pooling(tmp_path, {"pooling_mode": "mean"})
    texts = [[1] * length for length in (3, 39, 16, 5)]

    def batches(rows):
        return [
            (some, feeds["input_ids"].shape[1]) for some, feeds in embedder(tmp_path).batches(texts, rows)
        ]

    assert batches(2) == [([0, 2], 16), ([3], 16), ([1], 40)]
    assert batches(1) == [([0], 3), ([1], 39), ([2], 16), ([3], 5)]


def test_a_classifier_is_no_encoder():
    assert is_encoder(INPUTS, outputs("last_hidden_state")) and not is_encoder(INPUTS, outputs("logits"))
