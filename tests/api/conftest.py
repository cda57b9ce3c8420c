import pytest

from tests.api.harness import Scripted, serving


@pytest.fixture
def service():
    return Scripted()


@pytest.fixture
async def api(service):
    async with serving(service) as api:
        yield api
