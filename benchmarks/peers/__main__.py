"""Runs Queuety beside tuned peers and bare SQL, on a throwaway PostgreSQL with durability on."""

import argparse
import asyncio
import json
import shlex
import shutil
import subprocess
import sys
import venv
from collections.abc import Callable, Collection
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import uvloop

from benchmarks.harness.child import ROOT, ChildFailed, child
from benchmarks.harness.delay import delayed
from benchmarks.harness.output import figure
from benchmarks.harness.profiling import SERVER_SETTINGS, profiled
from benchmarks.harness.server import (
    SET_UPS,
    add_server_options,
    assignment,
    clean_database,
    describe,
    postgres,
)
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.interface import Settings
from benchmarks.peers.report import Report
from benchmarks.peers.workloads import WORKLOADS, Sample

PEERS_VENV = ROOT / ".venv-peers"
PEERS_PYTHON = PEERS_VENV / "bin" / "python"
RESTATE_SERVER = "@restatedev/restate-server@1.8.1"
REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.lower().replace("_", "-").replace(",", " ").split()
        if not names or not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"got {text!r}; choose from {', '.join(known)}")
        return [name for name in known if name in names]

    return parse


def tuning(text: str) -> tuple[str, str, object]:
    target, value = assignment(text)
    system, _, name = target.partition(".")
    contender = CONTENDERS.get(system)
    if not contender or not any(name in contender.settings(workload) for workload in WORKLOADS):
        raise argparse.ArgumentTypeError(f"no setting {target!r}; see benchmarks/peers/contenders.py")
    return system, name, json.loads(value)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--only", type=names_among(WORKLOADS), default=list(WORKLOADS), help=", ".join(WORKLOADS))
    add("--systems", type=names_among(CONTENDERS), default=list(CONTENDERS), help=", ".join(CONTENDERS))
    add("--rounds", type=int, default=3, help="trials of each system on each workload (3)")
    add("--delay", type=float, default=0, metavar="MS", help="added to each round trip of the workers")
    add("--tune", type=tuning, action="append", default=[], metavar="SYSTEM.NAME=VALUE", help="repeatable")
    add_server_options(parser)
    add("--profile", action="store_true", help="write stacks and statement times for each trial")
    add("--timeout", type=float, default=90, metavar="SECONDS", help="for one trial (90)")
    add("--out", type=Path, default=ROOT / "benchmarks" / "results", help="for peers.md, .json and .svg")
    options = parser.parse_args()
    if options.rounds < 1 or options.delay < 0:
        parser.error("--rounds must be at least 1, and --delay at least 0")
    options.systems = [
        system
        for system in options.systems
        if options.set_up in CONTENDERS[system].set_ups
        and set(options.only) & set(CONTENDERS[system].workloads)
    ]
    if not options.systems:
        parser.error("none of these systems runs any of these workloads on this set-up")
    if options.profile and not shutil.which("py-spy"):
        parser.error("--profile needs py-spy: run `.venv/bin/pip install py-spy`")
    options.postgres = (SERVER_SETTINGS if options.profile else {}) | dict(options.postgres)
    return options


def install_peers() -> None:
    installed = PEERS_VENV / REQUIREMENTS.name
    if installed.exists() and installed.read_text() == REQUIREMENTS.read_text():
        return
    print(f"Installing the peers in {PEERS_VENV.name}", file=sys.stderr)
    venv.create(PEERS_VENV, clear=True, symlinks=True, with_pip=True)
    subprocess.run([PEERS_PYTHON, "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS], check=True)
    installed.write_text(REQUIREMENTS.read_text())


def install_restate() -> None:
    if (PEERS_VENV / "node_modules" / "@restatedev").exists():
        return
    if not shutil.which("npm"):
        raise SystemExit(
            "Restate's server is an npm package. Install npm, or leave restate out of --systems."
        )
    # The only install script among its packages reports the download.
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--silent", f"--prefix={PEERS_VENV}"]
    subprocess.run(["npm", "install", *flags, RESTATE_SERVER], check=True)


async def run_trial(
    server_dsn: str, workload: str, system: str, settings: Settings, options: argparse.Namespace
) -> Sample:
    python = PEERS_PYTHON if CONTENDERS[system].is_peer else sys.executable
    profile = options.out / f"{workload}-{system}"
    async with (
        clean_database(server_dsn) as dsn,
        delayed(dsn, options.delay) as worker_dsn,
        # Restate's server looks for a newer release when it starts, even with its telemetry off.
        child("benchmarks.peers.workloads", python, is_offline=system == "restate") as client,
        profiled(client.pid, dsn, profile) if options.profile else nullcontext(),
        asyncio.timeout(options.timeout),
    ):
        sample: Sample = await client.call("measure", workload, system, settings, dsn, worker_dsn)
        return sample


async def run_all(dsn: str, options: argparse.Namespace) -> Report:
    report = Report(
        options.set_up,
        {
            "Command": f"`{shlex.join(['scripts/bench', *sys.argv[1:]])}`",
            "Set-up": f"{options.set_up}: {SET_UPS[options.set_up]}",
            "Rounds": str(options.rounds),
            **await describe(dsn, options.postgres),
            "Queuety": ", ".join(
                f"{name}=={version(name)}" for name in ("queuety-async", "asyncpg", "uvloop")
            ),
            "Peers": ", ".join([*REQUIREMENTS.read_text().split(), RESTATE_SERVER]),
        },
    )
    for round_ in range(options.rounds):
        for workload in options.only:
            systems = [system for system in options.systems if workload in CONTENDERS[system].workloads]
            for turn in range(len(systems)):
                system = systems[(turn + round_) % len(systems)]  # Another goes first in each round.
                tuned = {name: value for owner, name, value in options.tune if owner == system}
                settings = CONTENDERS[system].settings(workload) | tuned
                try:
                    sample = await run_trial(dsn, workload, system, settings, options)
                except (ChildFailed, TimeoutError) as error:
                    outcome = str(error) or f"No result in {options.timeout:g} s."
                    report.failures.append(f"{system} on {workload}, round {round_ + 1}. {outcome}")
                else:
                    outcome = f"{figure(sample['value'])} {WORKLOADS[workload].unit}"
                    report.add(workload, system, settings, sample)
                print(f"round {round_ + 1}  {workload:12} {system:9} {outcome}", file=sys.stderr)
    return report


def main() -> int:
    options = parse_options()
    if any(CONTENDERS[system].is_peer for system in options.systems):
        install_peers()
    if "restate" in options.systems:
        install_restate()
    with postgres(options.postgres, options.set_up) as dsn:
        report = uvloop.run(run_all(dsn, options))
    report.save(options.out)
    print(report.markdown(), end="")
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
