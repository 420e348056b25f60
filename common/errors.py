"""Errors that are meant for people."""


class StartupError(Exception):
    """Why a process cannot start: one line with the cause and the fix."""


class RequestError(Exception):
    """Fails one request and no other."""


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
