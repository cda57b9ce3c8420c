"""Failures, in OpenAI's shape."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ray_omni.pipeline.errors import BadRequest, OmniError

logger = logging.getLogger("ray_omni.api")


class Unsupported(BadRequest):
    code = "unsupported_parameter"


class Unauthorized(OmniError):
    code = "invalid_api_key"
    status = 401


class Forbidden(OmniError):
    code = "access_denied"
    status = 403


class UnknownModel(OmniError):
    code = "model_not_found"
    status = 404


class TooLarge(OmniError):
    code = "request_too_large"
    status = 413


def describe(error: Exception, request_id: str) -> dict[str, Any]:
    """The `error` object for a client. A failure that is not the client's is logged."""
    if not isinstance(error, OmniError):
        # The exception's own message may quote the prompt, so only debug logging shows it.
        frames = "".join(traceback.format_tb(error.__traceback__))
        logger.error("request %s: unexpected %s\n%s", request_id, type(error).__name__, frames)
        logger.debug("request %s: %r", request_id, error)
        error = OmniError("The server failed to answer this request.")
    elif error.status >= 500:
        logger.warning("request %s: %s", request_id, error.code)
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = kinds.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name `param` in a refusal that is raised inside."""
    try:
        yield
    except BadRequest as error:
        raise type(error)(f"{param}: {error.message}", param) from None


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Call the field at fault what the client called it."""
    try:
        yield
    except OmniError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        rest = error.message.removeprefix(error.param)
        raise type(error)(rest if rest == error.message else name + rest, name) from None
