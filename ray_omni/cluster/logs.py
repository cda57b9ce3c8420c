"""A replica's log, in which no text from a caller can pass for a line of the server's."""

import logging

_CONTINUATION = "\n    | "


class SafeFormatter(logging.Formatter):
    """Only a record's first line starts at the margin, and control characters are written as escapes.

    It works on the finished record, so it covers the message, its arguments and its traceback alike.
    """

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).rstrip("\n").split("\n")
        return _CONTINUATION.join(map(_escape, lines))


def configure_logging() -> None:
    """Send this package's records to stderr, unless the operator has given its logger a handler already."""
    logger = logging.getLogger("ray_omni")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(SafeFormatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    # This handler prints the warnings of libraries that have none. OpenTelemetry's quote a bad `tracestate` header.
    if logging.lastResort:
        logging.lastResort.setFormatter(SafeFormatter())


def _escape(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
