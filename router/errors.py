"""Request errors that only the router raises."""

from splitserve.common.errors import InvalidRequestError, RequestError


class DeadlineError(RequestError):
    def __init__(self) -> None:
        super().__init__("timeout: the request did not finish in time")


class TooLargeError(InvalidRequestError):
    pass
