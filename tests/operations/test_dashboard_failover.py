"""Chromium against two providers on PostgreSQL, behind nginx with TLS, across a failover."""

import re
import shutil
import subprocess
import time

import pytest
from playwright.sync_api import expect

from chargefed.security import tls
from csp_server.certificates import CertificateAuthority
from csp_server.provider import open_provider
from csp_server.simulation.processes import find_free_ports
from tests.dashboard import conftest as dashboard_fixtures
from tests.settlement.seeding import DAY, add_bid, format_table, list_starts
from tests.support.settings_file import merge_settings
from tests.support.subprocess_federation import SubprocessFederation, wait_until_blocking

browser = dashboard_fixtures.browser

NGINX_CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    upstream chargefed {{ server 127.0.0.1:{port}; server 127.0.0.2:{port} backup; }}
    server {{
        listen 127.0.0.1:{proxy_port} ssl;
        ssl_certificate proxy.pem; ssl_certificate_key proxy.pem;
        location / {{ proxy_pass http://chargefed; proxy_set_header Host $http_host; }}
    }}
}}
"""


@pytest.fixture
def federation(tmp_path, create_database):
    """The process `provider` leads, and `standby` runs in a copy of its directory."""
    flags = "--database", create_database(), "--timezone", "UTC"
    with SubprocessFederation(tmp_path, ["depot", "mall"], *flags, days=3) as federation:
        standby = shutil.copytree(federation.provider, tmp_path / "standby")
        merge_settings(standby / "settings.toml", {"dashboard_listen": "127.0.0.2"})
        federation.start_provider()
        wait_until_blocking(lambda: federation.read_log_events("provider", "serving"))
        federation.start("standby", "csp_server", "run", standby)
        yield federation


@pytest.fixture
def proxy_url(tmp_path, federation):
    if not shutil.which("nginx"):
        pytest.skip("nginx is not on PATH; on Debian, `apt-get install nginx-light`")
    key, proxy_port = tls.generate_key(), find_free_ports()
    authority = CertificateAuthority("proxy", tls.generate_key())
    certificate = authority.issue_provider_certificate(key, "127.0.0.1", time.time() + 86_400)
    (tmp_path / "proxy.pem").write_bytes(certificate + key)
    (tmp_path / "nginx.conf").write_text(
        NGINX_CONFIGURATION.format(port=federation.port + 2, proxy_port=proxy_port)
    )
    with subprocess.Popen(["nginx", "-e", "stderr", "-p", tmp_path, "-c", "nginx.conf"]) as nginx:
        try:
            wait_until_blocking((tmp_path / "nginx.pid").exists)
            yield f"https://127.0.0.1:{proxy_port}"
        finally:
            nginx.kill()


def test_operator_works_through_a_tls_proxy_before_and_after_a_failover(
    browser, federation, proxy_url
):
    with open_provider(federation.provider) as provider:
        add_bid(provider, DAY, 10)
    token = (federation.provider / "dashboard.token").read_text().strip()
    meter = format_table("start,kwh", list_starts(DAY), 11).encode()
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(60_000)
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: urls.append(request.url))
        day_row = page.get_by_role("region", name="Settlement by day").locator("tbody tr").last

        def log_in():
            page.goto("about:blank")
            page.goto(f"{proxy_url}/login#{token}")
            expect(page).to_have_url(f"{proxy_url}/")

        def change_station(verb, expected_state):
            page.goto(f"{proxy_url}/stations/mall")
            page.get_by_text(f"{verb} this station").click()
            page.get_by_role("button", name=f"{verb} mall").click()
            expect(page.locator("h1 + .badge")).to_have_text(expected_state)

        log_in()
        assert [cookie["secure"] for cookie in context.cookies()] == [True]
        change_station("Revoke", "revoked")
        page.goto(f"{proxy_url}/settlement?day={DAY}")
        file = {"name": "June.csv", "mimeType": "text/csv", "buffer": meter}
        page.get_by_label("File", exact=True).set_input_files(file)
        page.get_by_role("button", name="Upload").click()
        expect(day_row).to_contain_text("settled")
        wait_until_blocking((federation.root / "standby/meter/June.csv").exists)

        federation.kill_process("provider")

        wait_until_blocking(lambda: federation.read_log_events("standby", "serving"))
        expect(page.get_by_role("heading", name="Log in")).to_be_visible()
        log_in()
        page.goto(f"{proxy_url}/settlement?day={DAY}")
        expect(day_row).to_contain_text("settled")
        change_station("Reinstate", "invited")
        for path in ("/", "/portfolio", "/stations", "/rewards", "/guard", "/audit"):
            assert page.goto(proxy_url + path).status == 200
        expect(page.locator("main")).to_contain_text(re.compile("reinstate.*revoke", re.S | re.I))
    assert (federation.root / "standby/meter/June.csv").read_bytes() == meter
    assert errors == []
    assert all(url.startswith(proxy_url) for url in urls)
