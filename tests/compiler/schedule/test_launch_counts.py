"""Speed checks that count and don't time. If a change lowers a count, lower it here too."""

import pytest

from tests.compiler.schedule.networks import bert_base, resnet50
from tests.small_models import GPU, NVIDIA, launches_of, plan

settings = pytest.mark.parametrize(
    ("record", "precision", "open_sizes"),
    [(GPU, "fp32", False), (GPU, "fp16", True), (NVIDIA, "fp16", False)],
    ids=["portable_fp32", "portable_fp16_open", "tensor_cores"],
)


@settings
def test_resnet50_takes_at_most_60_launches(record, precision, open_sizes):
    compiled = plan(resnet50("batch" if open_sizes else 1), record, precision=precision)
    for batch in (1, 32) if open_sizes else (1,):
        # 53 convolutions, the classifier, two poolings, and the input's change of layout.
        # For one image, the first pooling is inside the first convolution.
        assert len(launches_of(compiled, (batch, 3, 224, 224))) == 56 + open_sizes


@settings
def test_bert_base_takes_at_most_100_launches(record, precision, open_sizes):
    compiled = plan(
        bert_base("batch", "length") if open_sizes else bert_base(1, 128), record, precision=precision
    )
    for shape in ((1, 128), (32, 7)) if open_sizes else ((1, 128),):
        launches = launches_of(compiled, shape, shape, shape)
        assert sum("attention" in launch.name for launch in launches) == 12
        # A layer has four products, attention and two norms. The embeddings and the mask come first.
        assert len(launches) == 12 * 7 + 2
