"""PostgreSQL's addresses, and keeping their passwords out of sight."""

import os
import ssl
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode, urlsplit

from teamtape.schema.errors import ConfigurationError, logger

_FORM = "postgresql://user:password@host:5432/database"


# libpq's options that asyncpg lacks, and would send to the server as settings. Statements have deadlines of their
# own here, so those for keeping a connection alive are not needed.
_NOT_NEEDED = {
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout"),
    *("fallback_application_name", "sslcompression", "sslsni", "gssdelegation", "load_balance_hosts"),
    *("client_encoding", "min_protocol_version", "max_protocol_version", "sslkeylogfile", "replication"),
    "prepared_statement_cache_size",  # SQLAlchemy's.
}
# Each with the values that ask for no check.
_NOT_ENFORCED = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "sslcertmode": ("allow",),
    **dict.fromkeys(("require_auth", "requirepeer", "sslcrldir"), ()),
}
_MAY_HOLD_AT = ("user", "password", "application_name", "fallback_application_name", "options", "host", "sslpassword")


def checked(db_url: object) -> str:
    """The address as the driver takes it. The errors never quote it, since a bad one's password may be anywhere."""
    scheme, separator, rest = db_url.strip().partition("://") if isinstance(db_url, str) else ("", "", "")
    # SQLAlchemy's form, which agno's users have, names a driver after a plus.
    if not separator or scheme.partition("+")[0].lower() not in ("postgres", "postgresql"):
        raise ConfigurationError(f"db_url must have the form {_FORM}.")
    try:
        parts = urlsplit(f"postgresql://{rest}")
        login, _, hosts = parts.netloc.rpartition("@")
        for host in hosts.split(","):
            _ = urlsplit(f"//{host}").port
        options = _options(parts.query)
        # Elsewhere it is the end of a password that held a slash or a question mark.
        strays = [parts.path, *options, *(value for name, value in options.items() if name not in _MAY_HOLD_AT)]
        if "@" in "".join(strays) or "#" in rest:
            raise ValueError
    except ValueError:
        raise ConfigurationError(
            f"db_url is not of the form {_FORM}. In a password, write / ? # [ ] as %2F %3F %23 %5B %5D."
        ) from None
    if options.get("gssencmode") == "require":
        raise ConfigurationError("db_url has gssencmode=require, and asyncpg has no GSSAPI encryption. Use sslmode.")
    for name, harmless in _NOT_ENFORCED.items():
        if name in options and options[name] not in harmless:
            logger.warning(
                "%s in db_url is not enforced, since asyncpg lacks it. sslmode=verify-full checks the server.", name
            )
    query = parts.query
    # Actors on other nodes do not see this process's environment.
    if not passwords(db_url=parts.geturl()) and (password := os.environ.get("PGPASSWORD")):
        query += f"{'&' if query else ''}password={quote(password, safe='')}"
    login = f"{login.replace('@', '%40')}@" if login else ""
    return f"postgresql://{login}{hosts}{parts.path}{'?' if query else ''}{query}"


def for_asyncpg(db_url: str) -> tuple[str, float | None]:
    """The address in asyncpg's dialect, and its `connect_timeout`."""
    start, _, query = db_url.partition("?")
    options = {name: value for name, value in _options(query).items() if name not in {*_NOT_NEEDED, *_NOT_ENFORCED}}
    if mode := options.pop("ssl", None):  # SQLAlchemy's name for it, and JDBC's.
        options.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode.lower(), mode))
    if options.get("sslrootcert") == "system":
        options["sslrootcert"] = ssl.get_default_verify_paths().cafile or "system"
        options.setdefault("sslmode", "verify-full")
    if address := options.pop("hostaddr", None):
        options["host"] = address
    start = _overridden(urlsplit(start), options)
    timeout = options.pop("connect_timeout", "")
    return f"{start}{'?' if options else ''}{urlencode(options)}", float(timeout) if timeout.isdigit() else None


def _overridden(parts: SplitResult, options: dict[str, str]) -> str:
    """To libpq an option wins over the same part of the address, and to asyncpg it loses."""
    login, _, hosts = parts.netloc.rpartition("@")
    if options.keys() & {"host", "port"} and hosts and "," not in hosts:
        server, hosts = urlsplit(f"//{hosts}"), ""
        given = {"host": unquote(server.hostname or ""), "port": str(server.port or "")}
        options.update({name: value for name, value in given.items() if value and name not in options})
    if options.keys() & {"user", "password"}:
        given, login = {"user": parts.username or "", "password": parts.password or ""}, ""
        options.update({name: unquote(value) for name, value in given.items() if value and name not in options})
    return f"postgresql://{login}{'@' if login else ''}{hosts}{'' if 'dbname' in options else parts.path}"


def _options(query: str) -> dict[str, str]:
    """To libpq a plus is a plus."""
    return dict(parse_qsl(query.replace("+", "%2B")))


def passwords(db_url: str) -> list[str]:
    parts = urlsplit(db_url)
    options = _options(parts.query)
    found = [parts.password, unquote(parts.password or ""), options.get("password"), options.get("sslpassword")]
    return [password for password in found if password]


def shown(db_url: str) -> str:
    parts = urlsplit(db_url)
    user = f"{parts.username}@" if parts.username else ""
    return f"postgresql://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
