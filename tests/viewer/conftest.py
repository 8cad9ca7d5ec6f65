import json
import shutil
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest

from stores.postgres_server import postgres  # noqa: F401
from teamtape.viewer import viewing

CHROMIUM = ("chromium", "chromium-browser", "google-chrome")


class Site:
    """A running viewer, read as the page reads it."""

    def __init__(self, url):
        self.url, self.address = url, urlsplit(url)

    def request(self, path, method="GET", **headers):
        connection = HTTPConnection(self.address.netloc)
        try:
            connection.request(method, path if path.startswith("/") else self.address.path + path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers
        finally:
            connection.close()

    def read(self, view, **parameters):
        status, body, _ = self.request(f"api/{view}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)

    def steps(self, run, kind):
        """The details of each of a run's bars of one kind."""
        where = {"id": run.run_id, "session": run.session_id}
        bars = self.read("run", **where)["timeline"]["bars"]
        return [self.read("activity", **where, pick=bar["id"]) for bar in bars if bar["kind"] == kind]


@pytest.fixture
def site(inline, db):
    with viewing(db) as url:
        yield Site(url)


# For one module only: while Playwright runs, its event loop keeps async tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (program := next(filter(None, map(shutil.which, CHROMIUM)), None)) is None:
        pytest.skip("Chromium is not on the PATH")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def page(browser, site):
    """Every test also checks that no script fails, no policy is broken and nothing else is asked for."""
    page, faults = browser.new_page(base_url=site.url, viewport={"width": 1400, "height": 900}), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(site.url) or faults.append(request.url))
    yield page
    page.close()
    assert faults == []
