"""Cut a worker off past its lease, with nftables, and let it back: python -m benchmarks.soak.partition

It needs root, `unshare`, `nsenter`, `ip` and `nft`. All of it happens in network namespaces of its own,
which end with it. Unlike a frozen worker, one that is cut off gets no allowance from the judge.
"""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.harness.server import SETTINGS, connected
from benchmarks.soak import journal
from benchmarks.soak.fleet import LEASE, Fleet
from benchmarks.soak.load import Load
from benchmarks.soak.timeline import Timeline
from benchmarks.soak.trial import fleet_on, run_trial
from queuety_async.localdb import throwaway

PORT, WORKERS, SECONDS, PARTITION = 5432, 3, 45, 4 * LEASE
# The server listens on 127.0.0.1 alone, and takes only what seems to come from there.
RULES = f"""
table ip soak {{
    chain to_server {{ type nat hook prerouting priority -100; tcp dport {PORT} dnat to 127.0.0.1; }}
    chain as_local {{ type nat hook input priority 100; tcp dport {PORT} snat to 127.0.0.1; }}
    chain wall_in {{ type filter hook input priority 0; }}
    chain wall_out {{ type filter hook output priority 0; }}
}}
"""
CUT = "add rule ip soak wall_in iifname link0 drop; add rule ip soak wall_out ip daddr 10.0.0.2 drop"
MEND = "flush chain ip soak wall_in; flush chain ip soak wall_out"
IS_REGISTERED = "SELECT count(*) > 0 FROM queuety.workers WHERE pid = $1"


def run(*command: str, given: str | None = None) -> None:
    subprocess.run(command, input=given, text=True, check=True)


@contextmanager
def host(number: int) -> Iterator[list[str]]:
    """A namespace that is wired to this one. Yields the prefix that runs a command in it."""
    pipe = subprocess.PIPE
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout is not None
        holder.stdout.readline()
        link, enter = f"link{number}", ["nsenter", f"--target={holder.pid}", "--net"]
        here = f"""link add name {link} type veth peer name uplink netns {holder.pid}
            address add 10.0.{number}.1/24 dev {link}
            link set {link} up"""
        there = f"""address add 10.0.{number}.2/24 dev uplink
            link set uplink up
            route add default via 10.0.{number}.1"""
        run("ip", "-batch", "-", given=here)
        run(*enter, "ip", "-batch", "-", given=there)
        run("sysctl", "--quiet", f"net.ipv4.conf.{link}.route_localnet=1")
        yield enter


async def partition(dsn: str, fleet: Fleet, seconds: float) -> dict[str, object]:
    await asyncio.sleep(seconds / 4)
    victim, began = fleet.members[0].pid, time.time()
    async with connected(dsn) as admin:
        if not await admin.fetchval(IS_REGISTERED, victim):
            fleet.findings.append("the worker was not at work before the partition")
        run("nft", CUT)
        await asyncio.sleep(PARTITION)
        if await admin.fetchval(IS_REGISTERED, victim):
            fleet.findings.append("the cut-off worker's jobs were not taken back")
    run("nft", MEND)
    mended = time.time()
    await asyncio.sleep(seconds * 3 / 4 - PARTITION)
    ran = [entry for entry in journal.entries(fleet.directory) if entry.kind == "ran"]
    back = [entry.at - mended for entry in ran if entry.pid == victim and entry.at > mended]
    if not back:
        fleet.findings.append("the cut-off worker never worked again")
    return {
        "seconds cut off": PARTITION,
        "jobs that others ran meanwhile": sum(one.pid != victim and began < one.at < mended for one in ran),
        "seconds until it worked again": f"{min(back, default=float('nan')):.1f}",
    }


def main() -> None:
    """Only in a namespace that was made for it."""
    run("ip", "link", "set", "lo", "up")
    run("nft", "--file", "-", given=RULES)
    with ExitStack() as stack:
        prefixes = [stack.enter_context(host(number)) for number in range(WORKERS)]
        server = stack.enter_context(throwaway(settings=SETTINGS, port=PORT))
        fleet = stack.enter_context(fleet_on(server.tcp_dsn.replace("127.0.0.1", "10.0.0.1")))
        load, faults = Load(1, 200, 1, Timeline()), partial(partition, server.dsn, fleet)
        asyncio.run(run_trial(server.dsn, server.dsn, fleet, prefixes, load, faults, SECONDS))


if __name__ == "__main__":
    inside = "from benchmarks.soak.partition import main; main()"
    os.execvp("unshare", ["unshare", "--net", sys.executable, "-c", inside])
