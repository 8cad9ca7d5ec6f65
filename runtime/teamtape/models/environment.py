"""What a model takes from the driver's environment, which actors do not see."""

import os
from collections.abc import Iterable
from urllib.parse import urlsplit

PROXY_VARIABLES = {
    "http": ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"),
    "https": ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"),
}
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def first_set(names: Iterable[str]) -> str | None:
    """The name of the first of these variables that has a value."""
    return next((name for name in names if os.environ.get(name, "").strip()), None)


def proxy_variable(url: str) -> str | None:
    """The variable that names the proxy for this URL, if there is one."""
    parts = urlsplit(url)
    name = first_set(PROXY_VARIABLES[parts.scheme])
    host = parts.hostname or ""
    # A proxy would take a loopback address to mean itself.
    if name is None or host in ("localhost", "::1") or host.startswith("127."):
        return None
    listed = os.environ.get(first_set(("no_proxy", "NO_PROXY")) or "", "").lower().replace(",", " ").split()
    exempt = [entry.removeprefix("*.").lstrip(".") for entry in listed]
    forms = (f".{host}", f".{host}:{parts.port}")
    if "*" in exempt or any(form.endswith(f".{entry}") for entry in exempt for form in forms):
        return None
    return name
