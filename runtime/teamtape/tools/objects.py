"""What can be shown of an object that is no container: its text, its public attributes, or its picture."""

import base64
import inspect
import io
import re
from collections.abc import Mapping
from typing import Any

from teamtape.schema.chat import Image
from teamtape.tools.tables import has, is_instance

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6}")
_ELLIPSIS = re.compile(r"\.\.\.|…")
_SECRET_NAME = re.compile(
    r"(^|[_-])(pass(word|wd|phrase)|secret|credentials?|authorization|cookies?|(api|access|private|secret)[_-]?key)$"
    r"|^(token|auth)$|(access|api|auth|bearer|bot|refresh|session)[_-]?token$",
    re.IGNORECASE,
)
_MASK = "***"


def plain_text(value: Any) -> str:
    return "".join(str(value))  # Unlike `str`, this never gives a subclass back.


def whole_text(value: Any, *, or_repr: bool) -> str | None:
    """Its own `__str__`, or else its own `__repr__`, unless that holds an address or is shortened."""
    has_str = any("__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    if not has_str and not or_repr:
        return None
    text = plain_text(value)
    if isinstance(value, BaseException | type):
        return text
    if _ADDRESS.search(text) or (_ELLIPSIS.search(text) and (not has_str or has(value, "shape"))):
        return None
    # By convention, a repr in angle brackets only names its object.
    return text if has_str or not text.startswith("<") else None


def has_address(text: str) -> bool:
    return _ADDRESS.search(text) is not None


def public_attributes(value: Any) -> dict[str, Any]:
    """With credentials masked. A property counts only if it has a private attribute of its name: others may do work."""
    if inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, io.IOBase):
        return {}
    kind = type(value)
    slots = [
        name
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if inspect.ismemberdescriptor(member) and "__slots__" in vars(base)
    ]
    stored = {name: getattr(value, name) for name in slots if hasattr(value, name)} | getattr(value, "__dict__", {})
    unshown = {field.name for field in getattr(kind, "__attrs_attrs__", ()) if field.repr is False}
    public = {}
    for name, item in stored.items():
        if not name.startswith("_"):
            public[name] = _MASK if name in unshown else item
        elif (bare := name.rpartition("__")[2].lstrip("_")) and isinstance(getattr(kind, bare, None), property):
            public[bare] = getattr(value, bare)
    return {name: _masked(item) if isinstance(item, Mapping) else item for name, item in _masked(public).items()}


def _masked(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        name: _MASK if isinstance(name, str) and _SECRET_NAME.search(name) and item is not None else item
        for name, item in values.items()
    }


def as_image(value: Any) -> Image | None:
    """An `Image`, a PIL image or a Matplotlib figure, as the first."""
    if isinstance(value, Image):
        return value
    file, kind = io.BytesIO(), "png"
    if is_instance(value, "PIL.Image", "Image"):
        kind = "jpeg" if value.format == "JPEG" and value.mode in ("L", "RGB") else "png"
        is_storable = value.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (value if is_storable else value.convert("RGBA")).save(file, kind, quality=95)
    elif is_instance(value, "matplotlib.figure", "Figure"):
        value.savefig(file, format=kind)
    else:
        return None
    return Image(url=f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}")
