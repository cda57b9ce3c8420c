"""What a schema costs in speed, and whether every answer keeps to it."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import jsonschema

from bench import servers
from bench.comparison import Comparison, Setup, Side, medians
from ray_omni import load
from ray_omni.text.chat.instructions import schema_instructions
from tests.support.answers import SCHEMAS, record

_TOKENS = 128
_SAMPLES = 200
_PERSON = record(name={"type": "string"}, age={"type": "integer"}, about={"type": "string"})
#: Too long to end, so that every answer has the same number of tokens.
_PEOPLE = {"type": "array", "minItems": 50, "items": _PERSON}


def _format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def _held(question: str) -> dict[str, Any]:
    return load.chat_body(question, _TOKENS, False, None) | {"ignore_eos": False} | _format(_PEOPLE)


def _free(question: str) -> dict[str, Any]:
    """With the same prompt."""
    body = load.chat_body(question, _TOKENS, False, None)
    return body | {"messages": [{"role": "system", "content": schema_instructions(_PEOPLE)}, *body["messages"]]}


def _outcome(url: str, seed: int) -> str:
    schema = SCHEMAS[seed % len(SCHEMAS)]
    body = {"messages": [{"role": "user", "content": load.question(seed)}], "seed": seed, "temperature": 1}
    # A small model may nest a recursive schema for ever.
    body |= _format(schema) | {"max_tokens": 256}
    (choice,) = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=300).json()["choices"]
    if choice["finish_reason"] == "length":
        return "cut_short"
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    return "valid" if validator.is_valid(json.loads(choice["message"]["content"])) else "invalid"


def grammar(setup: Setup) -> Iterator[Comparison]:
    with servers.ray_omni("deployments/cpu.yaml") as server:
        for count in 1, 8:
            sides = [(Side("with a schema", []), _held), (Side("free", []), _free)]
            # In turns, since the machine's speed drifts. The first round warms up.
            for round_ in range(setup.rounds + 1):
                for group, (side, body) in enumerate(sides):
                    run = load.run(server.url, list(map(body, setup.questions(round_, count, count + group))), count)
                    assert all(trace.tokens == _TOKENS for trace in run.traces), "an answer has another length"
                    side.rounds += [medians(run)] * bool(round_)
            yield Comparison(f"CPU default, text, {count} at once", sides[0][0], sides[1][0])
        with ThreadPoolExecutor(16) as clients:
            outcomes = list(clients.map(lambda seed: _outcome(server.url, seed), range(_SAMPLES)))
        counts: dict[str, float] = {name: outcomes.count(name) for name in ("valid", "invalid", "cut_short")}
        yield Comparison(f"{_SAMPLES} answers, over {len(SCHEMAS)} schemas", Side("ray_omni", [counts]), None)
