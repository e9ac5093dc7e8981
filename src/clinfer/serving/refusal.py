"""Why a request got no result."""

from http import HTTPStatus

from clinfer.errors import ClinferError


class Refusal(ClinferError):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: ClinferError) -> HTTPStatus:
    """Any other ClinferError is a mistake in the request."""
    return error.status if isinstance(error, Refusal) else HTTPStatus.BAD_REQUEST
