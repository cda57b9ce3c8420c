"""The pieces of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

#: Free spacing would let a model write blanks until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Any, is_strict: bool = True) -> str:
    """JSON that follows a schema. Unless it `is_strict`, the keywords that llguidance cannot enforce are ignored."""
    style = _JSON_STYLE if is_strict else _JSON_STYLE | {"lenient": True}
    return "%json " + json.dumps({**schema, "x-guidance": style} if isinstance(schema, Mapping) else schema)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
