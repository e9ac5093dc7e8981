"""Why a request got no result."""

from http import HTTPStatus

from clinfer.errors import ClinferError

CLIENT_GONE = 499  # as nginx counts it: no client ever reads this status


class Refusal(ClinferError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: ClinferError) -> int:
    """Any other ClinferError is a mistake in the request."""
    return error.status if isinstance(error, Refusal) else HTTPStatus.BAD_REQUEST
