"""Failures, in OpenAI's shape."""

import logging
import traceback
from typing import Any

from ray_omni.common.errors import OmniError

logger = logging.getLogger("ray_omni.api")

#: OpenAI's `type` for the statuses that have one of their own.
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Unauthorized(OmniError):
    code = "invalid_api_key"
    status = 401


class UnknownModel(OmniError):
    code = "model_not_found"
    status = 404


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
    usual_kind = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _KINDS.get(error.status, usual_kind)
    return {"message": error.message, "type": kind, "param": error.param, "code": error.code}
