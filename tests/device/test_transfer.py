"""Copies between host and device, which on some CPU runtimes are done in place."""

import numpy as np

from clinfer import InferenceSession
from tests.models import parse_model


def test_a_new_input_never_reaches_a_run_that_is_still_queued(cpu_device):
    model = parse_model(
        "float[512, 512] x, float[512, 512] Weights",
        "a = MatMul(x, Weights) b = MatMul(a, Weights) c = MatMul(b, Weights) y = Add(c, x)",
    )
    session = InferenceSession(model, device=cpu_device)
    first, second = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    (expected,) = session.run(None, {"x": first})
    for _ in range(5):
        (queued,) = session.run_on_device(None, {"x": first})  # its input's buffer is back in the pool
        session.run(None, {"x": second.T})
        np.testing.assert_array_equal(queued.numpy(), expected)
