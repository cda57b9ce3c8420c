"""The ways a request can fail. Messages are safe to show to a client: no traces, paths or prompts."""

from collections.abc import Iterator


class OmniError(Exception):
    """A request failed. `param` names the field at fault, where there is one."""

    code = "internal_error"
    status = 500

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message


class BadRequest(OmniError):
    code = "invalid_request"
    status = 400


class ContextOverflow(BadRequest):
    code = "context_length_exceeded"


class CrashesStage(BadRequest):
    """The request takes a stage down each time it runs. Clients retry a 5xx, and must not retry this."""

    code = "crashes_stage"


class Unsupported(BadRequest):
    """The request has a field that would change the answer, and that is not honoured."""

    code = "unsupported_parameter"


class Forbidden(OmniError):
    code = "access_denied"
    status = 403


class NotFound(OmniError):
    code = "not_found"
    status = 404


class ReadTimeout(OmniError):
    """The client was too slow to send."""

    code = "request_timeout"
    status = 408


class TooLarge(OmniError):
    code = "request_too_large"
    status = 413


class Overloaded(OmniError):
    code = "overloaded"
    status = 429


class Unavailable(OmniError):
    code = "unavailable"
    status = 503


class UpstreamError(OmniError):
    """A remote thinker's endpoint failed."""

    code = "upstream_error"
    status = 502


class TimedOut(OmniError):
    code = "timeout"
    status = 504


class OutOfMemory(OmniError):
    code = "out_of_memory"


class NumericalError(OmniError):
    code = "numerical_error"


class HandoffError(OmniError):
    """What one stage sent to the next does not add up."""

    code = "handoff_error"


class StageLost(Unavailable):
    """A stage's process, or an object that it owned, is gone. The request can be tried again."""

    code = "stage_lost"


class ConfigError(ValueError):
    """The deployment cannot start as configured. The message names the key."""


def quoted(value: str) -> str:
    """A client's own value, for a message. Only its start, since it may be megabytes long."""
    return f"{value[:100]!r}..." if len(value) > 100 else repr(value)


def error_from_code(code: str, message: str, param: str | None) -> OmniError:
    """Rebuild an error that another process has sent."""
    kind = next((kind for kind in error_kinds() if kind.code == code), OmniError)
    return kind(message, param)


def error_kinds(base: type[OmniError] = OmniError) -> Iterator[type[OmniError]]:
    """`base`, and then every class that derives from it."""
    yield base
    for child in base.__subclasses__():
        yield from error_kinds(child)
