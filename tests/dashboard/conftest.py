import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.testclient import TestClient

from csp_server.dashboard.app import build_app
from csp_server.provider import open_provider
from tests.dashboard import seeding
from tests.dashboard.seeding import read_token


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH; on Debian, `apt-get install chromium`")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        # Emulating a graphics card would take longer than the tests.
        flags = ["--disable-gpu", "--disable-software-rasterizer"]
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@pytest.fixture
def page(browser):
    """Fails a test that leaves an error in the console, opens a dialog or calls another host."""
    with browser.new_context() as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.violations = violations = []
        local = "http://127.0.0.1:", "file:", "data:"
        page.on("console", lambda m: m.type == "error" and violations.append(m.text))
        page.on("pageerror", lambda error: violations.append(str(error)))
        page.on("dialog", lambda dialog: (violations.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda r: r.url.startswith(local) or violations.append(r.url))
        yield page
        assert violations == []


@pytest.fixture
def provider(tmp_path):
    with open_provider(seeding.create_provider(tmp_path, ["depot", "mall", "quay"])) as provider:
        yield provider


@pytest.fixture
def anonymous_client(provider):
    return TestClient(build_app(provider, lambda: None), follow_redirects=False)


@pytest.fixture
def api_client(provider, anonymous_client):
    return TestClient(
        anonymous_client.app, headers={"Authorization": f"Bearer {read_token(provider)}"}
    )


@pytest.fixture
def browser_client(provider, anonymous_client):
    client = TestClient(anonymous_client.app, follow_redirects=False)
    assert client.post("/login", data={"token": f" {read_token(provider)}\n"}).status_code == 303
    client.form = {"form_key": re.search('"form_key" value="(.+?)"', client.get("/audit").text)[1]}
    return client
