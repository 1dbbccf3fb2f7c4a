"""A served dashboard, and the system's Chromium to look at it."""

import asyncio
import os
import shutil
from contextlib import asynccontextmanager, suppress

from playwright.async_api import async_playwright, expect

from queuety_async.dashboard import serve

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE = {"viewport": {"width": 375, "height": 700}, "has_touch": True, "is_mobile": True}
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

expect.set_options(timeout=30_000)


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


async def middle_of(locator):
    await locator.scroll_into_view_if_needed()
    box = await locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


async def double_click(locator):
    """Two clicks on one spot, 200 ms apart, whatever has come to be there by the second."""
    spot = await middle_of(locator)
    await locator.page.mouse.click(*spot)
    await asyncio.sleep(0.2)
    await locator.page.mouse.click(*spot)
