"""The certificate and key that the servers are given."""

import ssl
from pathlib import Path
from typing import NamedTuple

from clinfer.errors import ClinferError


class Tls(NamedTuple):
    cert: Path
    key: Path

    def ssl_options(self) -> dict[str, str]:
        """As both uvicorn and Ray Serve name them."""
        return {"ssl_certfile": str(self.cert), "ssl_keyfile": str(self.key)}


def check_tls(cert: str | Path | None, key: str | Path | None) -> Tls | None:
    """The servers would fail late and obscurely, or ask for a password."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ClinferError("TLS needs both --tls-cert and --tls-key.")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ClinferError(
            f"Can't use the certificate '{cert}' with the key '{key}': {error.strerror}. "
            "Give a matching pair of PEM files, the key without a password."
        ) from None
    return Tls(Path(cert).absolute(), Path(key).absolute())
