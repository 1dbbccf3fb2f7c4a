import re

import pytest
from playwright.async_api import expect

from tests.dashboard.browser import served
from tests.dashboard.scene import MARKUP, busy
from tests.support.waiting import reaches


async def test_a_page_updates_live_and_keeps_what_is_typed(page, work):
    await page.clock.install()
    await page.goto("jobs")
    await page.get_by_label("Queue").fill("half typ")
    job = await work.dispatch()
    await page.clock.fast_forward(2000)
    await expect(page.locator(f"#job-{job.id}")).to_contain_text("pending")
    await expect(page.get_by_label("Queue")).to_have_value("half typ")
    await expect(page.get_by_label("Queue")).to_be_focused()


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 375])
async def test_markup_shows_as_text_and_every_page_fits_and_keeps_to_itself(app, url, page, width):
    complaints, requests = [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    await page.set_viewport_size({"width": width, "height": 800})
    async with busy(app, MARKUP) as scene:
        for path in scene.paths:
            await page.goto(path or "./")
            assert MARKUP in await page.locator("main").text_content() or path == "workers"
            assert await page.locator("main img").count() == 0
            assert await page.evaluate("document.documentElement.scrollWidth") <= width, path
    assert complaints == []
    assert all(request.startswith(url) for request in requests)


@pytest.mark.slow
async def test_actions_are_taken_from_the_pages(app, page, work):
    job = await work.dispatch()
    await page.goto(f"jobs/{job.id}")
    page.once("dialog", lambda dialog: dialog.accept())
    await page.get_by_role("button", name="Cancel").click()
    await expect(page.locator("h1")).to_contain_text("cancelled")
    await page.get_by_role("button", name="Retry").click()
    await expect(page.locator("h1")).to_contain_text("pending")

    run = await app.workflow("w").wait_for_signal("go").dispatch({})
    await page.goto(f"runs/{run.id}")
    await page.get_by_label("Name").fill("go")
    await page.get_by_label("Payload").fill(MARKUP)
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("#toast")).to_contain_text("not valid JSON")
    await page.get_by_label("Payload").fill('{"by": "ana"}')
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator("h1")).to_contain_text("completed")
    assert await run.result() == {"by": "ana"}

    await page.goto("budgets")
    await page.get_by_placeholder("Name, or prefix*").fill("openai")
    await page.get_by_label("Units", exact=True).fill("24")
    await page.get_by_role("button", name="Set budget").click()
    row = page.locator("#budget-group-openai")
    await expect(row).to_contain_text("/ 24")
    await row.get_by_role("button", name="Pause").click()
    await expect(row).to_contain_text("paused")


@pytest.mark.slow
async def test_a_form_on_another_site_cannot_take_an_action(url, page, work):
    job = await work.dispatch()
    form = f'<form method="post" action="{url}jobs/{job.id}/cancel"><button>Win</button></form>'
    elsewhere = url.replace("127.0.0.1", "localhost") + "prize"
    await page.route(elsewhere, lambda route: route.fulfill(body=form, content_type="text/html"))
    await page.goto(elsewhere)
    async with page.expect_response("**/cancel") as answer:
        await page.get_by_role("button").click()
    assert (await answer.value).status == 403
    await reaches(job, "pending")


@pytest.mark.slow
async def test_a_page_says_when_its_server_is_gone_and_keeps_its_figures(app, page):
    async with served(app) as url:
        await page.goto(url)
    await expect(page.locator("#live")).to_have_text(re.compile(r"Offline · \d+s old"))
    await expect(page.locator("h1")).to_have_text("Overview")
