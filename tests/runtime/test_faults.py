"""A bad index can't escape."""

import numpy as np
import pytest

from clinfer import ClinferError, InferenceSession
from tests.small_models import assert_close, lookup, reference

GOOD, BAD = {"ids": np.array([0, 6, -7])}, {"ids": np.array([0, 7, 1])}
EXPECTED = reference(lookup(), GOOD)


@pytest.fixture
def session(device):
    return InferenceSession(lookup(), device=device)


@pytest.mark.parametrize("index", [7, -8, 2**31, 2**32 + 1, -(2**63)])
def test_run_names_the_node_and_later_runs_are_unaffected(session, index):
    with pytest.raises(ClinferError, match="'y' met an index"):
        session.run(None, {"ids": np.array([0, index, 1])})
    assert_close(session.run(None, GOOD), EXPECTED)
    session.synchronize()


def test_only_the_guilty_run_raises_when_its_output_is_read(session):
    before, guilty, after = (session.run_on_device(None, feeds)[0] for feeds in (GOOD, BAD, GOOD))
    assert_close([before.numpy(), after.numpy()], EXPECTED * 2)
    with pytest.raises(ClinferError, match="'y' met an index"):
        guilty.numpy()
    session.synchronize()


def test_synchronize_raises_once_however_many_runs_follow(session):
    session.run_on_device(None, BAD)
    ids = {"ids": session.to_device(GOOD["ids"])}
    for _ in range(1100):  # more than there are status words
        session.run_on_device(None, ids)
    with pytest.raises(ClinferError, match="'y' met an index"):
        session.synchronize()
    session.synchronize()
