"""The system's Chromium, headless, for pages on this machine."""

import contextlib
import os
import shutil
import tempfile

import pytest

FLAGS = [
    "--headless",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # The projector needs WebGL, which this draws without a GPU.
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
]

# TensorBoard's pages are nested shadow trees, which a plain selector does not enter.
_FIND = """
const selector = arguments[0], found = [];
(function search(root) {
    found.push(...root.querySelectorAll(selector));
    for (const element of root.querySelectorAll('*')) if (element.shadowRoot) search(element.shadowRoot);
})(document);
return found.filter(element => element.getClientRects().length);
"""


@contextlib.contextmanager
def chromium(width=1280, height=800):
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # Or it will not start.
        for flag in [*FLAGS, *as_root, f"--user-data-dir={profile}", f"--window-size={width},{height}"]:
            options.add_argument(flag)
        # Given the driver's path, selenium downloads nothing.
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as window:
            yield window


def shown(window, selector):
    """The visible elements that match."""
    return window.execute_script(_FIND, selector)


def texts(window, selector):
    return window.execute_script("return arguments[0].map(e => e.textContent.trim())", shown(window, selector))
