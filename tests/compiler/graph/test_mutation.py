"""A damaged model gives an answer or a ClinferError, and nothing else."""

import collections

import pytest

import clinfer
from tests.compiler.graph.models import load
from tests.compiler.graph.mutation import mutant, originals

pytestmark = pytest.mark.filterwarnings("ignore")


def outcomes(seeds, attempt):
    models, counts = originals(), collections.Counter()
    for seed in seeds:
        try:
            attempt(*mutant(seed, models))
            counts["answered"] += 1
        except clinfer.ClinferError:
            counts["refused"] += 1
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    return counts


def test_loading_survives_damage():
    counts = outcomes(range(2000), lambda data, feeds: load(data).to_proto())
    assert min(counts["answered"], counts["refused"]) > 500


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_running_survives_damage_and_leaves_the_device_working(seeds, cpu_device):
    def run(model, feeds):
        session = clinfer.InferenceSession(model, device=cpu_device, fallback="error", memory_limit=1 << 30)
        return session.run(None, feeds)

    before = [run(model, feeds)[0] for model, feeds in originals()]
    counts = outcomes(seeds, run)
    assert min(counts["answered"], counts["refused"]) > len(seeds) / 10
    for (model, feeds), expected in zip(originals(), before, strict=True):
        assert (run(model, feeds)[0] == expected).all()
