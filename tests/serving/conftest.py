import pytest
import trustme

from tests.serving.running import GRAPHS, running_server, save_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_model(folder, name) for name in GRAPHS}


@pytest.fixture(scope="session")
def pems(tmp_path_factory):
    """A folder with a certificate for loopback, its key, its authority, and a key that is not its own."""
    folder, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "authority.pem")
    authority.private_key_pem.write_to_path(folder / "other.pem")
    issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    return folder


@pytest.fixture(scope="session")
def server(models):
    with running_server(*models.values(), "--max-queue", 8, "--max-request-mb", 1) as running:
        yield running
