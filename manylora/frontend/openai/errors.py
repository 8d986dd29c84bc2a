"""Turns an error into the HTTP status and the JSON body that OpenAI's clients expect."""

from typing import Any

from manylora.errors import EngineError, ManyLoraError, TooLongError, UnknownAdapterError

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES: dict[type, str] = {UnknownAdapterError: "model_not_found", TooLongError: "context_length_exceeded"}


class Refusal(ManyLoraError):
    """An error with an HTTP status of its own. With 429, the client may try again after `retry_after` seconds."""

    def __init__(self, message: str, status: int, retry_after: int = 1) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


def status_of(error: ManyLoraError) -> int:
    if isinstance(error, Refusal):
        return error.status
    return 404 if isinstance(error, UnknownAdapterError) else 503 if isinstance(error, EngineError) else 400


def error_body(error: ManyLoraError) -> dict[str, Any]:
    status = status_of(error)
    kind = _KINDS.get(status, "server_error" if status >= 500 else "invalid_request_error")
    code = _CODES.get(type(error), "invalid_api_key" if status == 401 else None)
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}
