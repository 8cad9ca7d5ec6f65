"""PostgreSQL's addresses, and keeping their passwords out of sight."""

import os
from urllib.parse import parse_qs, quote, unquote, urlsplit

from teamtape.schema.errors import ConfigurationError

_FORM = "postgresql://user:password@host:5432/database"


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
        if "@" in parts.path + parts.query or "#" in rest:
            raise ValueError
    except ValueError:
        raise ConfigurationError(
            f"db_url is not of the form {_FORM}. In a password, write / ? # [ ] as %2F %3F %23 %5B %5D."
        ) from None
    query = parts.query
    # Actors on other nodes do not see this process's environment.
    if not passwords(db_url=parts.geturl()) and (password := os.environ.get("PGPASSWORD")):
        query += f"{'&' if query else ''}password={quote(password, safe='')}"
    login = f"{login.replace('@', '%40')}@" if login else ""
    return f"postgresql://{login}{hosts}{parts.path}{'?' if query else ''}{query}"


def passwords(db_url: str) -> list[str]:
    parts = urlsplit(db_url)
    query = parse_qs(parts.query)
    found = [parts.password or "", unquote(parts.password or ""), *query.get("password", [])]
    return [password for password in found + query.get("sslpassword", []) if password]


def shown(db_url: str) -> str:
    parts = urlsplit(db_url)
    user = f"{parts.username}@" if parts.username else ""
    return f"postgresql://{user}{parts.netloc.rpartition('@')[2]}{parts.path}"
