"""Tables, rows and arrays as lists and dicts that keep their labels. None of their libraries is imported here."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any


def is_instance(value: Any, module: str, *names: str) -> bool:
    """A value cannot be of a library that nothing has imported."""
    kinds = tuple(getattr(sys.modules.get(module), name, None) for name in names)
    return any(isinstance(kind, type) and isinstance(value, kind) for kind in kinds)


def has(value: Any, *names: str) -> bool:
    """Asks the type, since a proxy or a data frame may answer to any name."""
    return all(hasattr(type(value), name) for name in names)


def is_missing(value: Any) -> bool:
    return type(value).__name__ in ("NaTType", "NAType") and type(value).__module__.startswith("pandas")


def table(columns: Sequence[Any], rows: Iterable[Iterable[Any]]) -> Any:
    """A dict for each row, unless dicts would lose a column: a repeated name, or every name if there is no row."""
    cells = [list(row) for row in rows]
    if cells and _are_distinct(columns):
        return [dict(zip(columns, row, strict=True)) for row in cells]
    return {"columns": list(columns), "rows": cells}


def row(names: Sequence[Any], values: Iterable[Any]) -> Any:
    return dict(zip(names, values, strict=True)) if _are_distinct(names) else table(names, [values])


def _are_distinct(names: Sequence[Any]) -> bool:
    return len(set(names)) == len(set(map(str, names))) == len(names)


def from_table(value: Any) -> Any:
    """A data frame or a column as plain containers, or `NotImplemented` for anything else."""
    if is_instance(value, "pandas", "DataFrame"):
        return _pandas_frame(value)
    if is_instance(value, "pandas", "Series"):
        return _pandas_series(value)
    if is_instance(value, "pandas", "MultiIndex") and any(name is not None for name in value.names):
        return table(_index_names(value), value.tolist())
    if is_instance(value, "pandas", "Index"):
        return _named(value.name, value.tolist())
    if is_instance(value, "polars", "DataFrame"):
        return table(value.columns, value.rows())
    if is_instance(value, "polars", "Series"):
        return _named(value.name or None, value.to_list())
    if is_instance(value, "pyarrow", "Table", "RecordBatch"):
        return table(value.column_names, zip(*(column.to_pylist() for column in value.columns), strict=True))
    for method in ("to_pylist", "as_py", "toarray"):  # Arrow's arrays and scalars, and sparse matrices.
        if has(value, method):
            return getattr(value, method)()
    if has(value, "to_dataframe", "dims"):  # xarray.
        return value.to_dict()
    return value.to_pandas() if has(value, "to_pandas") else NotImplemented


def _named(name: Any, values: Any) -> Any:
    return values if name is None else {name: values}


def _is_numbering(index: Any) -> bool:
    """Whether it only counts the rows."""
    return bool(index.names == [None] and index.tolist() == list(range(len(index))))


def _index_names(index: Any) -> list[Any]:
    unnamed = ["index"] if index.nlevels == 1 else [f"level_{level}" for level in range(index.nlevels)]
    return [fallback if name is None else name for name, fallback in zip(index.names, unnamed, strict=True)]


def _pandas_frame(frame: Any) -> Any:
    # Column by column, since a row of mixed numbers would turn its integers into floats.
    names, columns = frame.columns.tolist(), [column for _, column in frame.items()]
    if not _is_numbering(frame.index):
        names = [*_index_names(frame.index), *names]
        columns = [*map(frame.index.get_level_values, range(frame.index.nlevels)), *columns]
    cells = [
        [None if missing else cell for cell, missing in zip(column.tolist(), column.isna(), strict=True)]
        for column in columns
    ]
    rows = table(names, zip(*cells, strict=True))
    levels = frame.columns.names  # A pivot table's columns are the values of these.
    return rows if all(level is None for level in levels) else {"columns_by": list(levels), "table": rows}


def _pandas_series(series: Any) -> Any:
    if _is_numbering(series.index):
        return _named(series.name, series.tolist())
    if series.index.names == [None] and _are_distinct(labels := series.index.tolist()):
        return _named(series.name, row(labels, series.tolist()))
    return _pandas_frame(series.to_frame("value" if series.name is None else series.name))


def from_array(value: Any) -> Any:
    """What has `tolist`, which drops the names of NumPy's fields and makes bare numbers of its finer times."""
    if is_instance(value, "numpy", "ndarray", "generic") and (value.dtype.kind in "mM" or value.dtype.names):
        if value.ndim:
            return list(value)
        if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}
        if isinstance(value.tolist(), int):
            return str(value[()])
    return value.tolist()
