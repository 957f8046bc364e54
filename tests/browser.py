"""The system's Chromium, kept from contacting anyone."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

PROGRAM = shutil.which("chromium")
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextlib.contextmanager
def chromium():
    flags = [*_QUIET, "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with (
        sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=PROGRAM, args=flags)) as browser,
    ):
        yield browser
