"""Long strings are stored once, and events refer to them by digest.

A reference is a JSON string that starts with NUL, which no other string on the tape can hold.
"""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Mapping

_LONG = 200
_STRING = re.compile(rb'("[^"\\]*+(?:\\.[^"\\]*+)*+")')
_REFERENCE = re.compile(rb'"\\u0000([0-9a-f]{24})"')
_CACHED_BYTES = 16_000
_CACHED_TEXTS = 1024


def split(data: bytes) -> tuple[bytes, list[tuple[str, bytes]]]:
    """The JSON with its long strings replaced by references, and those strings."""
    texts: list[tuple[str, bytes]] = []
    if len(data) < _LONG:
        return data, texts
    pieces = _STRING.split(data)  # The strings are at the odd places.
    for place in range(1, len(pieces), 2):
        if len(body := pieces[place]) >= _LONG:
            name = hashlib.blake2b(body, digest_size=12).hexdigest()
            texts.append((name, body))
            pieces[place] = b'"\\u0000%s"' % name.encode()
    return b"".join(pieces) if texts else data, texts


def references(data: bytes) -> list[str]:
    return [name.decode() for name in _REFERENCE.findall(data)]


def joined(data: bytes, texts: Mapping[str, bytes]) -> bytes:
    """Raises KeyError for a text that is missing."""
    return _REFERENCE.sub(lambda match: texts[match[1].decode()], data)


class TextCache:
    """Definitions recur in every run. A digest's text never changes, so it need not be read twice."""

    def __init__(self) -> None:
        self._texts: OrderedDict[str, bytes] = OrderedDict()

    def known(self, names: set[str]) -> dict[str, bytes]:
        found = {name: self._texts[name] for name in names if name in self._texts}
        for name in found:
            self._texts.move_to_end(name)
        return found

    def remember(self, name: str, body: bytes) -> None:
        if len(body) <= _CACHED_BYTES:
            self._texts[name] = body
            if len(self._texts) > _CACHED_TEXTS:
                self._texts.popitem(last=False)
