import asyncio
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from queuety_async.cli.commands.demo import files
from tests.cli.processes import line_with, page, read_until, started
from tests.support.waiting import eventually

CHECKOUT = Path(__file__).parents[2]
LIVE_WORK = {
    "": b"Blocked keys",
    "budgets": b"model:tokens",
    "accounts": b"tenant:acme",
    "waiting": b"debounce",
    "permits": b'id="permit-',
    "jobs": b"embed",
    "workflows": b"release_notes",
    "machines": b"support_ticket",
    "schedules": b"summary:acme",
    "workers": b"webhooks",
    "handlers": b"batches of 20",
}
DEMO_SCHEMAS = "SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'queuety\\_demo\\_%'"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "[red]notes.txt").write_text("Budget first.\nThe budget holds.\n")
    (tmp_path / "long.txt").write_text("workflow runs\n" * 2000)
    return tmp_path


@pytest.mark.slow
async def test_the_demo_outlives_a_kill_stops_a_loop_and_names_what_it_cannot_read(queuety, folder, conn):
    (folder / "latin.txt").write_bytes("café".encode("latin-1"))
    (folder / "gone.txt").symlink_to(folder / "nothing")
    (folder / "loop").symlink_to(folder)
    (folder / os.fsdecode(b"odd\xff\x1b.bin")).write_bytes(b"\0")
    os.mkfifo(folder / "pipe")
    async with started("demo", folder) as demo:
        shown = " ".join((await demo.communicate())[0].decode().split())
    assert demo.returncode == 0, shown
    for expected in [
        "2 files, 2,002 lines, 4,005 words",
        "long.txt 3 2000 4000 workflow",
        "inner/[red]notes.txt 1 2 5 budget",
        "gone.txt a dangling link",
        "latin.txt not UTF-8",
        r"odd\udcff\x1b.bin not text",
        "pipe not a regular file",
        "kill -9",
        "6 files, 6 calls to the model, 0 repeats. The model billed 800, and the ledger has 800.",
        "After 15 calls",
        "4,800 of 5,000 spent",
    ]:
        assert expected in shown
    assert "is buried" not in shown
    assert 3 <= int(re.search(r"saw it: (\d+) of 12", shown)[1]) <= 8
    assert await conn.fetchval(DEMO_SCHEMAS) == 0


@pytest.mark.slow
async def test_the_demo_takes_an_empty_folder(queuety, tmp_path):
    async with started("demo", tmp_path) as demo:
        shown = (await demo.communicate())[0].decode()
    assert demo.returncode == 0, shown
    assert "0 files, 0 lines" in shown
    assert "4,800 of 5,000 spent" in shown


async def test_a_folder_that_is_not_one_gets_one_line(offline, folder):
    assert "no such file" in await offline.refusal("demo", folder / "absent")
    assert "not a directory" in await offline.refusal("demo", folder / "long.txt")


def test_what_a_large_folder_has_too_much_of_is_told(folder, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_FILE", 100)
    listing = files.list_files(folder)
    assert (len(listing.sizes), listing.too_large, listing.is_cut_short) == (1, [Path("long.txt")], False)
    for limit in ("MOST_FILES", "MOST_BYTES"):
        with monkeypatch.context() as lowered:
            lowered.setattr(files, limit, 1)
            assert files.list_files(folder).is_cut_short


@pytest.mark.slow
@pytest.mark.parametrize(("typed", "outcome"), [(b"\n", b"2,002 lines"), (b"n\n", b"Not approved")])
async def test_on_a_terminal_the_demo_asks_for_its_approval(queuety, folder, typed, outcome):
    keyboard, terminal = pty.openpty()
    async with started("demo", folder, stdin=terminal, stdout=terminal) as demo:
        os.close(terminal)
        assert b"Report" not in await read_until(keyboard, b"Publish the report?")
        os.write(keyboard, typed)
        assert outcome in await read_until(keyboard, b"Next:")
        assert await demo.wait() == 0
    os.close(keyboard)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_the_demo_serves_its_dashboard_and_cleans_up_when_stopped(queuety, folder, conn, stop):
    async with started("demo", folder, "--dashboard") as demo:
        url = re.search(r"http://\S+", await line_with(demo, "http://"))[0]
        for path, sign in LIVE_WORK.items():

            async def is_shown(path=path, sign=sign):
                return sign in await asyncio.to_thread(page, url.replace("?", f"{path}?"))

            await eventually(is_shown)
        demo.send_signal(stop)
        assert b"Traceback" not in (await demo.communicate())[0]
    assert await conn.fetchval(DEMO_SCHEMAS) == 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_installed_wheel_runs_the_demo_with_no_dsn_and_no_input(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "wheel", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
    run("venv/bin/pip", "install", "--no-compile", *(tmp_path / "dist").glob("*.whl"))
    shown = run("venv/bin/queuety", "demo")
    assert "base_events.py" in shown
    assert 0 < int(re.search(r"saw it: (\d+) of 12", shown)[1]) <= 12
    assert "0 repeats" in shown
    assert "4,800 of 5,000 spent" in shown
    refused = subprocess.run([tmp_path / "venv/bin/queuety", "dashboard"], capture_output=True, text=True)
    assert "queuety-async[dashboard]" in refused.stderr
