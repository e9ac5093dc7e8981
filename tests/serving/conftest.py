import pytest

from tests.serving.running import GRAPHS, running_server, save_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_model(folder, name) for name in GRAPHS}


@pytest.fixture(scope="session")
def server(models):
    with running_server(*models.values(), "--max-queue", 8, "--max-request-mb", 1) as running:
        yield running
