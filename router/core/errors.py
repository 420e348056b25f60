"""Request errors that only the router raises."""

from splitserve.common.base.errors import InvalidRequestError, RequestError, UnavailableError


class DeadlineError(RequestError):
    def __init__(self) -> None:
        super().__init__("timeout: the request did not finish in time")


class TooLargeError(InvalidRequestError):
    pass


class UnsupportedFieldError(InvalidRequestError):
    """The field means something to another server, and this one cannot do it."""


class StoppingError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the server is stopping")
