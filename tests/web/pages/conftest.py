import shutil
from contextlib import ExitStack, closing

import pytest
import requests
from bs4 import BeautifulSoup

from tests.support import missing
from tests.support.simulation import World

QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


class Html(BeautifulSoup):
    def said(self, selector="main"):
        """The text of the one element that matches, as it reads."""
        (found,) = self.select(selector)
        return " ".join(found.get_text().split())

    def texts(self, selector):
        return [" ".join(found.get_text().split()) for found in self.select(selector)]

    def links(self, selector="main"):
        return [link["href"] for link in self.select(f"{selector} a[href]")]

    def link(self, text):
        return next(link["href"] for link in self.select("a[href]") if link.get_text().strip() == text)


@pytest.fixture
def page(api):
    """Gets a page, by its path below /odf or by a link, from the API server in this process."""

    def get(path, user="admin", *, role=None, status=200):
        url = api.url + (path if path.startswith("/") else f"/odf/{path}")
        response = session.get(url, cookies={"_token": api.token(user, role)} if user else {}, timeout=120)
        assert response.status_code == status, response.text
        html = Html(response.text, "html.parser")
        html.response = response
        return html

    with requests.Session() as session:
        session.trust_env = False
        yield get


@pytest.fixture
def world(api, tmp_path):
    """Puts a real controller, with a simulated Airflow and clock, behind the pages."""
    # A dataset's page reads real storage, which the simulation's own bucket is not.
    with closing(
        World(tmp_path / "odf", f"sqlite:///{tmp_path}/world.db", storage_url=api.settings.storage_url)
    ) as world:
        api.server.odf.state.node = world.node
        yield world


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium is not on PATH")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=path, args=QUIET)) as browser,
    ):
        yield browser


@pytest.fixture
def browse(chromium):
    """Opens a tab that is signed in. The test fails on any request elsewhere, and any error or refusal in our pages."""
    from playwright.sync_api import expect

    from tests.support.airflow import TIMEOUT

    faults = []

    def open_tab(url, token):
        context = stack.enter_context(closing(chromium.new_context(viewport={"width": 1400, "height": 900})))
        context.add_cookies([{"name": "_token", "value": token, "url": url}])
        context.set_default_timeout(TIMEOUT * 1000)
        tab = context.new_page()
        tab.on("pageerror", lambda error: "pages.js" in (error.stack or "") and faults.append(error.stack))
        tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        tab.on("request", lambda sent: sent.url.startswith((url, "data:", "blob:")) or faults.append(sent.url))
        return tab

    expect.set_options(timeout=TIMEOUT * 1000)
    with ExitStack() as stack:
        yield open_tab
    assert faults == []
