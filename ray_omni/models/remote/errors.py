"""Says to the caller what went wrong at the endpoint, and never shows the key."""

import re

import openai

from ray_omni.common.errors import BadRequest, ContextOverflow, OmniError, Overloaded, TimedOut, UpstreamError

_TOO_LONG = re.compile(r"context[ _](length|size|window)|prompt is too long|too many tokens", re.IGNORECASE)
_MOST_QUOTED_CHARACTERS = 300


def translate(error: Exception, key: str | None, timeout_s: float) -> OmniError:
    if isinstance(error, OmniError):
        return error
    if isinstance(error, TimeoutError | openai.APITimeoutError):
        return TimedOut(f"The thinker's endpoint sent nothing for {timeout_s:g} s (stages.thinker.timeout_s).")
    if isinstance(error, openai.APIStatusError):
        return _for_status(error.status_code, _quote(error, key))
    if isinstance(error, openai.APIConnectionError):
        return UpstreamError("The connection to the thinker's endpoint failed.")
    if isinstance(error, openai.APIError):
        return UpstreamError(f"The thinker's endpoint failed during its answer: {_quote(error, key)}")
    if isinstance(error, ValueError | LookupError | TypeError | AttributeError):
        return UpstreamError("The thinker's endpoint sent something that is not a chunk of a chat completion.")
    return cut_short()


def cut_short() -> UpstreamError:
    return UpstreamError("The thinker's endpoint closed its stream before the answer's end.")


def retry_after_s(error: Exception) -> float | None:
    """How long the endpoint wants to be left alone. It is None if asking again would not help."""
    if not isinstance(error, openai.APIStatusError):
        # After a time-out, the caller has waited long enough.
        return None if isinstance(error, TimeoutError | openai.APITimeoutError) else 0
    if error.status_code not in (408, 429) and error.status_code < 500:
        return None
    wanted = error.response.headers.get("retry-after", "")
    return float(wanted) if re.fullmatch(r"\d+(\.\d+)?", wanted) else 0


def _for_status(status: int, said: str) -> OmniError:
    if status in (401, 403):
        # The endpoint's own words are left out, since they may show a part of the key.
        return UpstreamError(f"The thinker's endpoint refused this server's key ({status}).")
    if status == 429:
        return Overloaded("The thinker's endpoint is over its rate limit or its quota (429).")
    if status in (400, 413, 422):
        kind = ContextOverflow if _TOO_LONG.search(said) else BadRequest
        return kind(
            f"The thinker's endpoint refused the request: {said}", "messages" if kind is ContextOverflow else None
        )
    if status == 404:
        return UpstreamError(f"The thinker's endpoint answered 404. Check stages.thinker.base_url and model. {said}")
    return UpstreamError(f"The thinker's endpoint answered {status}: {said}")


def _quote(error: openai.APIError, key: str | None) -> str:
    message = error.body.get("message") if isinstance(error.body, dict) else None
    text = message if isinstance(message, str) else "it gave no reason."
    if key:
        text = text.replace(key, "[key]")
    return " ".join(text.split())[:_MOST_QUOTED_CHARACTERS]
