# shellcheck shell=bash
# Sourced by the other scripts, to make .venv and install the system packages that are missing.
# All that it prints goes to standard error, so that a script's own output can be piped.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv

say() { printf '%s\n' "$*" >&2; }

fail() {
    say "$*"
    exit 1
}

has() { command -v "$1" >/dev/null; }

# install_package WHAT APT_PACKAGE BREW_ARGUMENTS...
install_package() {
    local what=$1 package=$2 apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    shift 2
    if has apt-get; then
        if [ "$(id -u)" != 0 ]; then
            has sudo || fail "$what is missing, and there is no sudo. As root, run: apt-get install $package"
            apt=(sudo "${apt[@]}")
        fi
        say "$what is missing. Installing it: apt-get install $package"
        # One unreachable source fails the update, though the package may come from another.
        [ -n "${apt_updated:-}" ] || "${apt[@]}" update >&2 || true
        apt_updated=yes
        "${apt[@]}" install -y --no-install-recommends "$package" </dev/null >/dev/null ||
            fail "Could not install $package. Install it yourself, then run this again."
    elif has brew; then
        say "$what is missing. Installing it: brew install $*"
        brew install "$@" >&2 || fail "Could not install $what. Install it yourself, then run this again."
    else
        fail "$what is missing. Install it with your system's package manager, then run this again."
    fi
}

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    return 1
}

make_venv() {
    local python version
    has python3 || find_python >/dev/null || install_package Python python3-venv python
    python=$(find_python) || fail "Queuety needs Python 3.11 or later. Install one, or name it in PYTHON."
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        version=$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
        install_package "Python's venv module" "python$version-venv" python
    fi
    say "Making $venv"
    "$python" -m venv --clear "$venv"
}

# A copied or moved environment still runs the code at the place where it was made.
venv_works() { grep -qsF "$venv" "$venv/bin/activate" && "$venv/bin/python" -c 'import pip' 2>/dev/null; }

# Prints NAME==VERSION for each NAME>=VERSION among the package's dependencies and extras.
# Where two extras name one library, the higher version holds, since they are installed together.
print_floors() {
    "$venv/bin/python" -c '
import re, sys, tomllib
project = tomllib.load(sys.stdin.buffer)["project"]
extras = [each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra]
floors = {}
for requirement in project["dependencies"] + extras:
    if floor := re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement):
        floors.setdefault(floor[1], []).append([int(part) for part in floor[2].split(".")])
for name, versions in floors.items():
    print(name + "==" + ".".join(map(str, max(versions))))' <"$root/pyproject.toml"
    # The oldest Typer uses names that later versions of Click warn about.
    echo 'click<8.2'
}

# need_environment base|dev|frameworks [floors]: .venv has the package as pyproject.toml now describes it, and leads PATH.
# With `floors` it is .venv-floors instead, where each dependency has the oldest version that we allow.
# The frameworks bring fifty more packages, so they go into .venv-frameworks.
need_environment() {
    [ "$1" != frameworks ] || venv=$root/.venv-frameworks
    [ -z "${2:-}" ] || venv=$root/.venv-floors
    local extra=${1#base} stamp=$venv/installed-$1.toml
    venv_works || make_venv
    if ! cmp -s "$root/pyproject.toml" "$stamp"; then
        say "Installing Queuety${extra:+ and its $extra extra} into $venv"
        if [ -n "${2:-}" ]; then print_floors; fi >"$venv/constraints.txt"
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check -c "$venv/constraints.txt" \
            -e "$root${extra:+[$extra]}" >&2
        cp "$root/pyproject.toml" "$stamp"
        cp "$root/pyproject.toml" "$venv/installed-base.toml"
    fi
    PATH=$venv/bin:$PATH
}

need_postgres() {
    local state
    [ -z "${QUEUETY_PG_BIN:-}" ] || return 0
    state=$("$venv/bin/python" -c '
from queuety_async.errors import DatabaseUnavailable
from queuety_async.localdb.binaries import find_binaries
try:
    find_binaries()
except DatabaseUnavailable:
    print("missing")')
    [ "$state" != missing ] || install_package PostgreSQL postgresql postgresql@17
}

need_test_programs() {
    has faketime || install_package libfaketime faketime libfaketime
    has pgbouncer || has /usr/sbin/pgbouncer || install_package PgBouncer pgbouncer pgbouncer
    has chromium || has chromium-browser || install_package Chromium chromium --cask chromium
}
