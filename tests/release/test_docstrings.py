"""`help()` has something to say about every public class, function, method and property."""

import importlib
import inspect

from release.test_public_api import MODULES, RETURNED, describe


def is_documented(value):
    if isinstance(value, type):
        # A dataclass or a named tuple without a docstring gets its signature as one.
        return bool(value.__doc__) and not value.__doc__.startswith(f"{value.__name__}(")
    return bool(inspect.getdoc(value))  # An override may inherit its docstring.


def test_every_public_name_has_a_docstring():
    modules = [importlib.import_module(f"teamtape{suffix}") for suffix in MODULES]
    values = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    missing = set()
    for name, value in (values | {kind.__name__: kind for kind in RETURNED}).items():
        if not callable(value):
            continue  # A constant or a type alias cannot carry one.
        for path, _ in describe(name, value):
            if not is_documented(value if path == name else getattr(value, path.rpartition(".")[2])):
                missing.add(path)
    assert sorted(missing) == []
