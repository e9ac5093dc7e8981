import pytest

import clinfer
from tests.vision.models import cell_detector, colour_classifier


@pytest.fixture(scope="session")
def detector(cpu_device):
    return clinfer.InferenceSession(cell_detector(), device=cpu_device)


@pytest.fixture(scope="session")
def classifier(cpu_device):
    return clinfer.InferenceSession(colour_classifier(), device=cpu_device)
