"""A worker as other programs see it: grpcurl, promtool and a browser."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import teletensor as tt
from tests.support.web import HOSTILE, get
from tests.support.workers import Daemon, eventually, unused_address

pytestmark = pytest.mark.tools


@pytest.fixture
def daemon():
    http = unused_address()
    with Daemon("--http", http, env={"TELETENSOR_TOKEN": "ann:secret"}) as daemon:
        assert daemon.address
        daemon.http = http
        yield daemon


def test_grpcurl_and_promtool(daemon):
    def grpcurl(what, token="secret"):
        command = ["grpcurl", "-plaintext", "-H", f"authorization: Bearer {token}", daemon.address]
        return subprocess.run([*command, *what.split()], capture_output=True, text=True)

    assert "teletensor.v1.Worker" in grpcurl("list").stdout.split()
    assert "teletensor.v1.Worker.Link" in grpcurl("list teletensor.v1.Worker").stdout.split()
    assert json.loads(grpcurl("teletensor.v1.Worker/Status").stdout)["devices"] == ["CPU:0"]
    assert "SERVING" in grpcurl("grpc.health.v1.Health/Check").stdout
    assert "Unauthenticated" in grpcurl("list", token="wrong").stderr

    metrics = get(f"http://{daemon.http}/metrics", "secret")[1]
    assert "teletensor_ops_total" in metrics
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)


@pytest.fixture
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in flags.split():
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def test_the_status_page_is_live_and_shows_text_as_text(daemon, browser):
    def shown(selector):
        return browser.execute_script(
            "const e = document.querySelector(arguments[0]); return e.hidden ? '' : e.innerText",
            selector,
        )

    browser.get(f"http://anyone:secret@{daemon.http}/")
    assert (shown("#memory"), shown("#stale")) == ("0 B", "")
    with tt.connect(daemon.address, token="secret"):
        x = tt.ones(1 << 20)
        with pytest.raises(tt.errors.InvalidArgumentError):
            tt.raw_ops.CheckNumerics(tensor=np.nan, message=HOSTILE).numpy()
        eventually(lambda: shown("#memory") == "4.0 MiB")
        eventually(lambda: float(tt.max(x)) and shown("#rate") != "0")
        assert "<script>alert(1)</script>" in shown("main")
        assert browser.execute_script("return document.scripts.length") == 1
        assert browser.get_log("browser") == []
    daemon.process.terminate()
    eventually(lambda: "not answering" in shown("#stale"))
