"""A file names the variable that holds a secret, and never the secret."""

import re

from teamtape.team.config.nodes import Node

_SECRET_NAME = re.compile(r"authorization|cookie|(^|[_-])(api[_-]?key|key|token|secret|password)$", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"://[^/@:]*:[^/]*@|[?&][\w-]*(key|token|secret|password)=", re.IGNORECASE)
_LONGEST_LOWER_CASE_NAME = 24


def variable_name(node: Node) -> str:
    """The message leaves the value out, since it may be the key itself."""
    name = node.value.strip() if isinstance(node.value, str) else ""
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or (len(name) > _LONGEST_LOWER_CASE_NAME and not name.isupper()):
        raise node.error(f"{node.key} takes the name of an environment variable, such as MY_API_KEY, not its value.")
    return name


def advice(key: str) -> str:
    return f"A secret does not belong in this file. Put it in an environment variable, and name that in {key}."


def refuse_secret_url(node: Node, instead: str) -> None:
    if isinstance(node.value, str) and _SECRET_IN_URL.search(node.value):
        raise node.error(f"{node.key} holds a password or a key. {advice(instead)}")


def refuse_secret_entries(node: Node, instead: str) -> None:
    for name, entry in node.entries().items():
        if _SECRET_NAME.search(name):
            raise entry.error(f"{name} is a credential. {advice(instead)}")
