import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from clinfer import ClinferError
from clinfer.serving import serve
from tests.serving.running import running_server

ROW = np.ones((1, 4), np.float32)


def test_both_protocols_are_served_over_tls_and_not_without(models, pems):
    arguments = ("--tls-cert", pems / "cert.pem", "--tls-key", pems / "key.pem")
    inputs = [tritonclient.grpc.InferInput("x", ROW.shape, "FP32").set_data_from_numpy(ROW)]
    with running_server(models["affine"], *arguments) as server:
        assert server.status["http"].startswith("https://")
        with pytest.raises(ConnectionError):
            server.request("/v2/health/live")
        with (
            tritonclient.grpc.InferenceServerClient(server.grpc) as client,
            pytest.raises(InferenceServerException, match="UNAVAILABLE"),
        ):
            client.infer("affine", inputs)

        server.trust(pems / "authority.pem")
        assert server.infer("affine", ROW)[1]["outputs"][0]["data"] == [3] * 4
        secure = {"ssl": True, "root_certificates": pems / "authority.pem"}
        with tritonclient.grpc.InferenceServerClient(server.grpc, **secure) as client:
            assert client.infer("affine", inputs).as_numpy("y").tolist() == [[3] * 4]


@pytest.mark.parametrize(
    ("cert", "key", "cause"),
    [
        ("cert.pem", None, "needs both"),
        (None, "key.pem", "needs both"),
        ("cert.pem", "absent.pem", "No such file"),
        ("cert.pem", "other.pem", "matching pair"),
        ("key.pem", "cert.pem", "matching pair"),
    ],
)
def test_an_unusable_certificate_stops_the_start(models, pems, cert, key, cause):
    with pytest.raises(ClinferError, match=cause):
        serve([models["affine"]], port=0, tls_cert=cert and pems / cert, tls_key=key and pems / key)
