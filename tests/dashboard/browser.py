"""A served dashboard, and the system's Chromium to look at it."""

import asyncio
import os
import shutil
from contextlib import asynccontextmanager, suppress

from playwright.async_api import async_playwright

from queuety_async.dashboard import serve

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@asynccontextmanager
async def served(app, **options):
    """The URL of a standalone dashboard on a free loopback port."""
    url = asyncio.get_running_loop().create_future()
    serving = asyncio.create_task(serve(app, port=0, on_ready=url.set_result, **options))
    try:
        yield await url
    finally:
        serving.cancel()
        with suppress(asyncio.CancelledError):
            await serving


@asynccontextmanager
async def chromium():
    assert CHROMIUM, "Install Chromium: scripts/test does."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=CHROMIUM, args=FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        try:
            yield browser
        finally:
            await browser.close()
