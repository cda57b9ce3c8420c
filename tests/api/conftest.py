import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.api.browser import Network, chromium
from tests.api.harness import Scripted, serving


@pytest.fixture
def service():
    return Scripted()


@pytest.fixture
async def api(service):
    async with serving(service) as api:
        yield api


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser(tmp_path_factory):
    credentials = {"username": "me", "password": "sesame"}
    async with chromium(tmp_path_factory.mktemp("browser"), http_credentials=credentials) as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def network(service, monkeypatch):
    monkeypatch.setenv("RAY_OMNI_API_KEY", "sesame")
    async with serving(service, flow={"resume_timeout_s": 4}) as api, Network(api.url) as network:
        yield network


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser, network):
    page, faults, urls = await browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(network.url)
    await expect(page.locator("#model")).to_have_text("scripted")
    yield page
    await page.close()
    assert not faults and all(url.removeprefix("blob:").startswith((network.url, "data:")) for url in urls)
