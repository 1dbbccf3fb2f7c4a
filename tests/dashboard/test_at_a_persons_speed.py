"""The pages in a browser, with real time passing between one move and the next."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from queuety_async import Abort, Allowance, Queuety, current
from queuety_async.localdb import throwaway
from queuety_async.monitoring import Monitor
from tests.dashboard.browser import PHONE, double_click, middle_of, served
from tests.dashboard.scene import busy
from tests.support.waiting import reaches

pytestmark = pytest.mark.slow

LOW_CONTRAST = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (colors) => {
    for (const color of colors) (canvas.fillStyle = color), canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (each) =>
    each ? [...behind(each.parentElement), getComputedStyle(each).backgroundColor] : [];
  return [...document.querySelectorAll(".badge, .chip, .dim, .error, main a, button")].filter((each) => {
    const ratio = luminance([getComputedStyle(each).color]) / luminance(behind(each));
    return Math.max(ratio, 1 / ratio) < 4.5;
  }).map((each) => each.outerHTML);
}"""


@pytest.fixture
def own_server():
    with throwaway(settings={"fsync": "off"}) as server:
        yield server


async def refreshes(page, count=2):
    """Wait until the page has been brought up to date so many times."""
    for _ in range(count):
        await page.evaluate("new Promise((done) => document.addEventListener('updated', () => done()))")


def row_of(page, group):
    return page.locator(f'[id="budget-group-{group}"]')


async def test_a_double_click_sets_a_budget_once_and_removing_it_asks_first(app, page):
    for name in ("tenant:*", "tenant:acme"):
        await app.groups.set_budget(name, 3)
    await page.goto("budgets")
    posts = []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    row = row_of(page, "tenant:acme")
    await row.get_by_label("New budget").fill("8")
    await double_click(row.get_by_role("button", name="Set"))
    await expect(row).to_contain_text("0 / 8")
    assert len(posts) == 1

    questions = []
    page.on("dialog", lambda dialog: (questions.append(dialog.message), dialog.accept())[1])
    await row.get_by_role("button", name="Remove").click()
    await expect(row).to_contain_text("0 / 3")
    assert "Remove the budget of 8" in questions[0]


async def test_a_double_click_pauses_one_queue_or_one_run_and_no_more(app, page, work):
    for queue in "abcdef":
        await work.options(queue=queue).dispatch()
    await page.goto("./")
    button = page.locator("#queue-d").get_by_role("button")
    spot = await middle_of(button)
    await double_click(button)
    await expect(button).to_have_text("Resume")
    await refreshes(page, 1)
    assert await middle_of(button) == pytest.approx(spot, abs=1)
    assert [queue.queue for queue in await Monitor(app).queues() if queue.is_paused] == ["d"]

    run = await app.workflow("w").wait_for_signal("go").dispatch({})
    await page.goto(f"runs/{run.id}")
    await double_click(page.get_by_role("button", name="Pause", exact=True))
    await refreshes(page)
    assert [entry.kind for entry in await run.timeline()] == ["started", "paused"]


async def test_slow_typing_outlasts_the_jobs_of_its_row_while_the_figures_go_on(app, page):
    release = asyncio.Event()

    @app.job(concurrency_group="tenant:acme", cost_units=2)
    async def hold():
        await release.wait()

    await app.groups.set_budget("tenant:*", 6)
    row = row_of(page, "tenant:acme")
    async with app.worker():
        try:
            await reaches(await hold.dispatch(), "processing")
            await page.goto("budgets")
            await expect(row).to_contain_text("2 / 6")
            await row.get_by_label("New budget").press("1")
        finally:
            release.set()
        await page.keyboard.type("200", delay=1500)
        await expect(row).to_contain_text("0 / 6")
        await page.keyboard.press("Enter")
        await expect(row).to_contain_text("0 / 1,200")


async def test_a_budget_that_changed_while_one_was_typed_is_refused_once_and_the_text_stays(app, page):
    await app.groups.set_budget("*", 5)
    await page.goto("budgets")
    field = page.get_by_label("New budget")
    await field.fill("8")
    await app.groups.set_budget("*", 20)
    await expect(row_of(page, "*")).to_contain_text("has 20 units")
    await field.press("Enter")
    await expect(page.locator("#toast")).to_contain_text("has changed to 20")
    await expect(field).to_have_value("8")
    await refreshes(page, 1)
    await page.get_by_role("button", name="Set", exact=True).click()
    await expect(row_of(page, "*")).to_contain_text("has 8 units")


async def test_under_a_resting_pointer_or_a_selection_figures_change_and_rows_stay(app, page, work):
    job = await work.dispatch()
    await page.goto("jobs")
    row = page.locator(f"#job-{job.id}")
    await page.mouse.move(*await middle_of(row))
    top = (await row.bounding_box())["y"]
    *_, newest = await app.jobs.dispatch_many(work.bind() for _ in range(60))
    await job.cancel()
    await expect(row).to_contain_text("cancelled")
    await expect(page.locator("#live")).to_have_text("Live · rows held")
    assert (await row.bounding_box())["y"] == pytest.approx(top, abs=1)

    await row.locator("td.id").select_text()
    await page.mouse.move(0, 0)
    await job.retry()
    await expect(row).to_contain_text("pending")
    assert (await page.evaluate("String(getSelection())")).strip() == f"#{job.id}"

    await page.evaluate("getSelection().empty()")
    await expect(page.locator(f"#job-{newest.id}")).to_be_visible()


async def test_the_keyboard_alone_can_act_and_keeps_its_place(app, page):
    for name in ("tenant:a", "tenant:b"):
        await app.groups.set_budget(name, 3)
    await page.goto("budgets")
    await page.keyboard.press("Tab")
    await expect(page.get_by_text("Skip to the content")).to_be_in_viewport()
    await page.keyboard.press("Enter")
    button = row_of(page, "tenant:b").locator("[data-key=pause] button")
    for _ in range(11):
        await page.keyboard.press("Tab")
    await expect(button).to_be_focused()
    await page.keyboard.press("Enter")
    await expect(button).to_have_text("Resume")
    await refreshes(page, 1)
    await expect(button).to_be_focused()
    assert [each.name for each in await Monitor(app).budgets() if each.is_paused] == ["tenant:b"]


@pytest.mark.parametrize("device", [PHONE])
async def test_on_a_phone_a_tap_stops_nothing_and_nothing_is_hidden_or_covered(app, page, work):
    await work.dispatch()
    await page.goto("./")
    row = page.locator("#queue-default")
    button = row.get_by_role("button")
    await button.tap()
    await expect(button).to_have_text("Resume")
    await work.dispatch()
    await expect(row.locator("[data-label=Pending]")).to_have_text("2")
    await expect(row.locator("[data-label=Workers]")).to_be_visible()
    await expect(page.locator("#live")).to_be_in_viewport()
    assert (await button.bounding_box())["height"] >= 44
    spot = await middle_of(button)
    assert (
        await page.evaluate("([x, y]) => document.elementFromPoint(x, y).textContent", list(spot)) == "Resume"
    )


async def test_filters_survive_a_mistake_a_tab_and_a_reload(page):
    await page.goto("jobs")
    typed = {"Handler": "send", "Queue": "mail", "Run id": "abc"}
    for label, text in typed.items():
        await page.get_by_label(label).fill(text)
    await page.get_by_role("link", name="Buried").click()
    await expect(page.locator("#problem")).to_contain_text("whole number")
    await page.reload()
    for label, text in typed.items():
        await expect(page.get_by_label(label)).to_have_value(text)
    await expect(page.get_by_role("link", name="Buried")).to_have_attribute("aria-current", "true")


async def test_the_limit_that_failed_a_run_is_raised_and_the_run_retried_in_one_action(app, page):
    @app.step
    async def spend(state):
        await current().charge(1500)

    run = await app.workflow("w").max_transitions(9).max_spend(1000).then(spend).dispatch({})
    async with app.worker():
        await reaches(run, "failed")
        await page.goto(f"runs/{run.id}")
        await page.locator(".limit.passed input.short").fill("2000")
        await double_click(page.locator(".limit.passed").get_by_role("button", name="Set and retry"))
        await expect(page.locator("h1")).to_contain_text("completed")
    budget = (await run.status()).budget
    assert (budget.max_spend, budget.max_transitions, budget.spend) == (2000, 9, 1500)


async def test_cancel_says_how_many_runs_it_will_stop_and_stops_them(app, page):
    child = app.workflow("child").wait_for_signal("go")
    root = await app.workflow("root").start_workflows("items", child).dispatch({"items": list(range(30))})
    async with app.worker():
        await root.result()
        await page.goto(f"runs/{root.id}")
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if "30 runs under way" in dialog.message else dialog.dismiss(),
        )
        await page.get_by_role("button", name="Cancel the 30 runs below").click()
        await expect(page.locator("#children")).to_contain_text("30 runs below it, 0 unfinished")


async def test_fifty_buried_jobs_are_retried_in_two_clicks(app, page):
    @app.job
    async def upload():
        raise Abort("The bucket is full.")

    await app.jobs.dispatch_many(upload.bind() for _ in range(50))
    await app.worker().flush()
    await page.goto("jobs?status=buried")
    await page.get_by_role("link", name="Retry all").click()
    await double_click(page.get_by_role("button", name="Retry 50 jobs"))
    await refreshes(page, 1)
    assert "/all/jobs/retry" in page.url  # The second click fell on no link that moved up.
    await expect(page.locator("#toast")).to_contain_text("Retried 50 jobs.")
    assert await app.jobs.count(status="pending") == 50


async def test_a_double_click_pauses_one_schedule_and_frees_one_key(app, page, work):
    for name in "abc":
        await app.schedules.set(name, work.bind(), every=3600)
    await page.goto("schedules")
    await double_click(page.locator("#schedule-b").get_by_role("button", name="Pause"))
    await refreshes(page)
    assert [each.name for each in await app.schedules.list() if each.is_paused] == ["b"]

    @app.job(ordered_by="{key}")
    async def fail(key: str):
        raise Abort("Gone")

    first, second = [await fail.dispatch(key) for key in "ab"]
    await app.worker().flush()
    await page.goto("waiting")
    await double_click(page.locator(f"#key-{first.id}").get_by_role("button", name="Retry"))
    await refreshes(page)
    assert [(await job.status()).status for job in (first, second)] == ["pending", "buried"]


async def test_a_credit_whose_answer_was_lost_is_added_once(app, page):
    async def lose_answer(route):
        await route.fetch(headers=route.request.headers | {"sec-fetch-site": "same-origin"})
        await route.abort()

    await app.accounts.set_allowance("acme", Allowance(100))
    await page.goto("account?name=acme")
    await page.route("**/credit", lose_answer, times=1)
    await page.get_by_label("Credit").fill("50")
    for answer in ("No answer came", "nothing was added"):
        await page.get_by_role("button", name="Add credit").click()
        await expect(page.locator("#toast")).to_contain_text(answer)
    assert (await app.accounts.balance("acme")).limit == 150


async def test_after_a_stall_the_page_says_how_old_it_is_and_then_keeps_its_pace(page):
    await page.goto("jobs")

    async def stall(route):
        await asyncio.sleep(6)
        await route.continue_()

    await page.route("**/jobs", stall, times=1)
    await expect(page.locator("#live")).to_have_text(re.compile(r"^\ds old"))
    await refreshes(page, 1)
    async with asyncio.timeout(20):
        await refreshes(page)
    await expect(page.locator("#live")).to_have_text("Live")


@pytest.mark.parametrize("device", [{"http_credentials": {"username": "ana", "password": "sesame"}}])
async def test_behind_a_password_a_page_outlasts_an_outage_and_so_does_its_text(page, own_server):
    app = Queuety(own_server.dsn, group_cost_budgets={"*": 5})
    async with served(app, actions=True, password="sesame") as url:
        await page.goto(f"{url}budgets")
        await page.get_by_label("New budget").fill("8")
        await asyncio.to_thread(own_server.stop, "immediate")
        await expect(page.locator("#live")).to_have_text(re.compile(r"No database · \d+s old"))
        await expect(row_of(page, "*")).to_contain_text("has 5 units")
        await page.keyboard.press("Enter")
        await expect(page.locator("#toast")).to_have_class(re.compile("bad"))
        await asyncio.to_thread(own_server.start)
        await expect(page.locator("#live")).to_have_text(re.compile("^Live"))
        await page.get_by_role("button", name="Set", exact=True).click()
        await expect(row_of(page, "*")).to_contain_text("has 8 units")


@pytest.mark.parametrize("device", [{"color_scheme": "light"}, {"color_scheme": "dark"}])
async def test_all_text_has_enough_contrast(app, page):
    async with busy(app) as scene:
        for path in scene.paths:
            await page.goto(path or "./")
            assert await page.evaluate(LOW_CONTRAST) == [], path
