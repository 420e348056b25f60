"""Request errors that only the router raises."""

import math

from splitserve.common.base.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    UnavailableError,
)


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


class RateLimitError(OverloadedError):
    """A tenant has reached a limit of its own."""

    def __init__(self, limit: str, seconds: float) -> None:
        super().__init__(f"Rate limit reached: {limit}. Please try again in {seconds:.3f}s.")
        self.headers = {
            "retry-after": str(math.ceil(seconds)),
            "retry-after-ms": str(math.ceil(1000 * seconds)),
        }
