from dataclasses import replace

import pytest

from clinfer import InferenceSession
from tests.small_models import assert_close, make_feeds, parse_model, reference


@pytest.mark.parametrize("batch", [8, 3])
def test_a_large_gather_of_patches_takes_several_points_at_a_time(gpu_family_device, batch):
    record = replace(gpu_family_device.capabilities, registers=0, compute_units=1)
    model = parse_model(
        f"float[{batch}, 3, 24, 22] x, float[16, 3, 3, 3] Filters",
        "y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, Filters)",
    )
    session, feeds = (
        InferenceSession(model, device=gpu_family_device.restricted(record)),
        make_feeds(model, {}),
    )
    assert_close(session.run(None, feeds), reference(model, feeds))
    (loaded,) = session._engine.loader.loaded()
    assert "unroll=4" in loaded.executor.plan.segments[0].launches[0].choice
