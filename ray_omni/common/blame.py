"""Makes an error name the field at fault as the caller knows it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ray_omni.common.errors import BadRequest, OmniError


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name `param` in any `BadRequest` that is raised inside."""
    try:
        yield
    except BadRequest as error:
        raise type(error)(f"{param}: {error.message}", param) from None


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Rename the field of any error that is raised inside. `names` maps our names to the caller's."""
    try:
        yield
    except OmniError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        message = error.message
        if message.startswith(error.param):
            message = name + message.removeprefix(error.param)
        raise type(error)(message, name) from None
