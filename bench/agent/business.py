"""The businesses that the agent answers for. A language model wrote their conversations and labelled the calls."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

_FOLDER = Path(__file__).with_name("businesses")
#: The choice step was tuned on the others, and never on this one.
HELD_OUT = "garage"
NAMES = ("dentist", "shop", "hotel", HELD_OUT)


class Turn(BaseModel):
    says: str
    #: By tool, a regular expression that each argument must match. With none, the turn should get only words.
    calls: dict[str, dict[str, str]] = {}


class Outcome(BaseModel):
    #: What the tool returns.
    result: str
    #: An answer that passes the result on has one of these.
    told: list[str]


class Business(BaseModel):
    instructions: str
    tools: list[dict[str, Any]]
    results: dict[str, Outcome]
    conversations: list[list[Turn]]

    def required(self, tool: str) -> list[str]:
        return next(own for own in self.tools if own["name"] == tool)["parameters"].get("required", [])


def load_business(name: str) -> Business:
    return Business.model_validate(yaml.safe_load((_FOLDER / f"{name}.yaml").read_text()))
