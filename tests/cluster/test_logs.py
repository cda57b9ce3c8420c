"""No text that a caller chose can pass for a line of the server's."""

import logging
import re

import pytest

from ray_omni.cluster.logs import configure_logging

FORGED = "2031-01-01 00:00:00,000 INFO request 7 stop"


@pytest.fixture
def logger(monkeypatch):
    """This stands in for the package's logger, which other tests read through caplog."""
    logger = logging.Logger("ray_omni")
    monkeypatch.setitem(logging.root.manager.loggerDict, "ray_omni", logger)
    monkeypatch.setattr(logging.lastResort, "formatter", None)
    return logger


def records_in(text):
    return [line for line in text.splitlines() if not line.startswith("    | ")]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n", "\x0b", "\x85", "\u2028", "\x1b[1G"])
def test_a_record_cannot_begin_another(logger, capsys, line_break):
    configure_logging()
    text = f"é三{line_break}{FORGED}"
    logger.info("turn %s", text)
    logger.error("failed", exc_info=ValueError(text))
    logging.Logger("a library with no handler").warning("bad header %s", text)
    log = capsys.readouterr().err
    assert [re.findall(r"^\S+ \S+ (\w+)", line) for line in records_in(log)] == [["INFO"], ["ERROR"], ["WARNING"]]
    assert log.count("é三") == log.count(FORGED) == 3
    assert log.replace("\n", "").isprintable()
