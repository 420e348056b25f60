"""Errors that are meant for people."""

import re
from typing import Any


class FatalError(Exception):
    """Ends the process, with one line and no traceback."""


class StartupError(FatalError):
    """Why a process cannot start: the cause and the fix."""


class RankError(FatalError):
    """A rank has died or hangs, so its worker fails as a whole."""


class RequestError(Exception):
    """Fails one request and no other."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Results carry these, and must be copyable whatever a subclass's constructor takes."""
        return Exception.__new__, (type(self), *self.args), self.__dict__


class InvalidRequestError(RequestError):
    def __init__(self, field: str | None, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt and `max_tokens`, is more than the server has room for."""

    # Clients search the message, and not the code: langchain for the first phrase in a stream and
    # the second outside one, and litellm for the third.
    WORDS = (
        "The request exceeds the context window (context_length_exceeded): "
        "this model's maximum context length is"
    )


def invalid_request_from(message: str) -> InvalidRequestError:
    """The error that had this message, which is all of it that a gRPC status carries."""
    kind = ContextLengthError if ContextLengthError.WORDS in message else InvalidRequestError
    named = re.fullmatch(r"([\w.\[\]]+): (.*)", message, re.DOTALL)
    return kind(named[1], named[2]) if named else kind(None, message)


class UnknownModelError(RequestError):
    pass


class OverloadedError(RequestError):
    pass


class UnavailableError(RequestError):
    pass


class RecalledError(UnavailableError):
    """The worker has not failed, and the request is to go on when the fleet does."""

    def __init__(self) -> None:
        super().__init__("the workers are paused, or are switching their weights")


class AbortedError(RequestError):
    def __init__(self) -> None:
        super().__init__("an admin has aborted the open requests")


class HandoffError(RequestError):
    """State could not be moved between workers. The reader can still compute it."""


class PeerLostError(HandoffError):
    """The other worker did not refuse: it fell silent, or could not be reached."""
