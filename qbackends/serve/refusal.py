"""The error for a request that will not be answered."""

from __future__ import annotations

from ..errors import UsageError


class Refusal(UsageError):
    """``param`` names the field at fault. ``code`` and ``status`` are for the server's clients."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


class TooLong(Refusal):
    """A prompt, with its answer, does not fit the context."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param, "context_length_exceeded")
