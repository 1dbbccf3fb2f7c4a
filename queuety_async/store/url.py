"""Read a PostgreSQL URL as libpq would, and turn it into asyncpg's arguments.

asyncpg knows only some of libpq's options. It sends the others to the server, which refuses them as unknown
settings. Each of those is honoured here, dropped if that is harmless, or refused by name if that is unsafe.
"""

import re
import ssl
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from queuety_async.errors import DatabaseUnavailable
from queuety_async.store.keepalive import Keepalive

CONNECT_TIMEOUT = 10
DSN_FORM = (
    "Write it as postgresql://user:password@host:5432/database, with special characters percent-encoded."
)

# Arguments of SQLAlchemy's engine and of asyncpg itself, which a URL shared with an engine may hold.
ENGINE_OPTIONS = {
    "async_fallback",
    "command_timeout",
    "prepared_statement_cache_size",
    "statement_cache_size",
    "timeout",
}
HARMLESS = {
    "client_encoding",  # Queuety's own connections always use UTF-8.
    "gssdelegation",
    "load_balance_hosts",  # Only one of the hosts is the primary.
    "max_protocol_version",
    "min_protocol_version",
    "sslcompression",
    "sslkeylogfile",
    "sslsni",
}
# Options that asyncpg can't enforce, each with the values at which it demands nothing.
UNENFORCEABLE = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "oauth_client_id": (),
    "oauth_client_secret": (),
    "oauth_issuer": (),
    "oauth_scope": (),
    "replication": ("0", "false", "no", "off"),
    "require_auth": (),
    "requirepeer": (),
    "scram_client_key": (),
    "scram_server_key": (),
    "sslcertmode": ("allow",),
    "sslcrldir": (),
}
CHANNEL_BINDING = (
    "The driver has no channel binding, so channel_binding=require is met by checking the server's "
    "certificate, as sslmode=verify-full does. Name its authority in sslrootcert, or remove channel_binding."
)


@dataclass(frozen=True)
class Url:
    hosts: str
    """For messages. It has no password."""
    targets: list[dict[str, Any]] = field(repr=False)
    """The arguments of `asyncpg.connect`, for each host."""
    connect_timeout: float
    keepalive: Keepalive
    session_attributes: str | None
    """A `target_session_attrs` that asks for something other than the primary."""
    advice: str
    """What to add to the message when connecting fails."""


def parse_url(dsn: str) -> Url:
    scheme, user, hosts, path, options = _split(dsn)
    if scheme not in ("postgres", "postgresql"):
        options = {name: value for name, value in options.items() if name not in ENGINE_OPTIONS}
    addresses = _addresses(hosts, options)
    advice = CHANNEL_BINDING if options.get("channel_binding") == "require" else ""
    arguments = _tls(options, is_local=any(host.startswith("/") for host, _ in addresses))
    for name, undemanding in UNENFORCEABLE.items():
        if name in options and options.pop(name).lower() not in undemanding:
            raise _refusal(name, "the driver can't enforce it, and ignoring it would be unsafe")
    timeout = _number(options, "connect_timeout")
    keepalive = Keepalive(
        _number(options, "keepalives") != 0,
        _number(options, "keepalives_idle"),
        _number(options, "keepalives_interval"),
        _number(options, "keepalives_count"),
        _number(options, "tcp_user_timeout"),
    )
    attributes = options.pop("target_session_attrs", "any")
    options.setdefault("application_name", options.pop("fallback_application_name", "queuety"))
    query = urlencode({name: value for name, value in options.items() if name not in HARMLESS})
    arguments["dsn"] = f"postgresql://{user}{path}?{query}"
    return Url(
        ",".join(f"{host}:{port}" if port else host for host, port in addresses) or "the default host",
        [arguments | {"host": host or None, "port": port} for host, port in addresses] or [arguments],
        timeout or CONNECT_TIMEOUT,
        keepalive,
        None if attributes in ("any", "primary", "read-write") else attributes,
        advice,
    )


def _split(dsn: str) -> tuple[str, str, str, str, dict[str, str]]:
    """The scheme, the user and password with their '@', the hosts, the path and the options."""
    # urlsplit() refuses a list of IPv6 hosts, so it gets only what follows the hosts.
    found = re.fullmatch(r"(postgres(?:ql)?(?:\+\w+)?)://([^/?#@]*@)?([^/?#@]*)([/?#].*)?", dsn, re.DOTALL)
    # An unescaped '/', '?' or '#' in a password would put a part of it where the host belongs.
    if found is None or (found[3] and not found[2] and "@" in dsn):
        raise DatabaseUnavailable(f"The DSN is not a PostgreSQL URL. {DSN_FORM}")
    rest = urlsplit(f"//host{found[4] or ''}")
    # SQLAlchemy repeats an option to give several hosts.
    options = {
        name: ",".join(values) if name in ("host", "port") else values[-1]
        for name, values in parse_qs(rest.query).items()
    }
    return found[1], found[2] or "", found[3], rest.path, options


def _addresses(hosts: str, options: dict[str, str]) -> list[tuple[str, int | None]]:
    named = options.pop("host", "")
    places = [unquote(each) for each in hosts.split(",")] if hosts else named.split(",") if named else []
    numeric = options.pop("hostaddr").split(",") if "hostaddr" in options else []
    if numeric and (options.get("sslmode") == "verify-full" or _trusts_system(options)):
        raise _refusal("hostaddr", "the driver would check the certificate against the address, not the host")
    count = max(len(places), len(numeric))
    ports = options.pop("port", "").split(",") if count else []
    addresses = []
    for n in range(count):
        place = places[n] if n < len(places) else ""
        found = None if place.startswith("/") else re.fullmatch(r"(\[.*\]|[^:]*):(.*)", place)
        host, port = found.groups() if found else (place, ports[min(n, len(ports) - 1)])
        if port and not (port.isdecimal() and int(port) < 2**16):
            raise DatabaseUnavailable(f"The DSN has a wrong option (its port). {DSN_FORM}")
        addresses.append((numeric[n] if n < len(numeric) else host.strip("[]"), int(port) if port else None))
    return addresses


def _trusts_system(options: dict[str, str]) -> bool:
    default = "system" if options.get("channel_binding") == "require" else None
    return options.get("sslrootcert", default) == "system"


def _tls(options: dict[str, str], *, is_local: bool) -> dict[str, Any]:
    if "ssl" in options:
        mode = options.pop("ssl")
        options.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode.lower(), mode))
    if options.pop("requiressl", "0") == "1":
        options.setdefault("sslmode", "require")
    trusts_system = _trusts_system(options)
    if options.get("channel_binding") == "require":
        # Channel binding guards against a server in the middle, and so does a checked certificate.
        if is_local or options.get("sslmode") == "disable":
            raise _refusal("channel_binding=require", "it needs TLS")
        del options["channel_binding"]
        options["sslmode"] = "verify-full"
    if not trusts_system:
        return {}
    options.pop("sslrootcert", None)
    if options.pop("sslmode", "verify-full") != "verify-full":
        raise _refusal("sslrootcert=system", "it needs sslmode=verify-full, as it does in libpq")
    try:
        return {"ssl": _system_context(options)}
    except (OSError, KeyError) as error:
        raise _refusal("TLS options", str(error)) from error


def _system_context(options: dict[str, str]) -> ssl.SSLContext:
    """asyncpg takes only a file of authorities, and ignores a URL's TLS options beside a context."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["postgresql"])
    if "sslcert" in options:
        context.load_cert_chain(options["sslcert"], options.get("sslkey"), options.get("sslpassword", ""))
    if "sslcrl" in options:
        context.load_verify_locations(options["sslcrl"])
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    if oldest := options.get("ssl_min_protocol_version"):
        context.minimum_version = ssl.TLSVersion[oldest.replace(".", "_")]
    if newest := options.get("ssl_max_protocol_version"):
        context.maximum_version = ssl.TLSVersion[newest.replace(".", "_")]
    return context


def _number(options: dict[str, str], name: str) -> int | None:
    if name not in options:
        return None
    try:
        return max(0, int(options.pop(name)))
    except ValueError:
        raise _refusal(name, "it must be a whole number") from None


def _refusal(option: str, why: str) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"Can't use the DSN's {option}: {why}.")
