"""Errors that are meant for people."""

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


class UnknownModelError(RequestError):
    pass


class OverloadedError(RequestError):
    pass


class UnavailableError(RequestError):
    pass


class HandoffError(RequestError):
    """State could not be moved between workers. The reader can still compute it."""


class PeerLostError(HandoffError):
    """The other worker did not refuse: it fell silent, or could not be reached."""
