"""Rows from Parquet files, and from the tables of pandas, Polars, Arrow and Ray Data."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from teamtape.evaluation.datasets.rows import DatasetError, Row, TypedRow
from teamtape.evaluation.datasets.tables import check_distinct, library_errors
from teamtape.tools.tables import is_instance

_BATCH_ROWS = 1000
_READ_BYTES = 1 << 20
_NAME = "The data set"

_Values = Iterator[Mapping[Any, Any]]


def parquet_rows(path: Path) -> Iterator[Row]:
    with library_errors(str(path)):
        import pyarrow.parquet

        # Without a buffer's size it reads a whole row group at once, which is often the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False) as file:
            rows = _from_batches(file.iter_batches(_BATCH_ROWS), str(path))
            for number, values in enumerate(_with_range_index(rows, file.schema_arrow, file.metadata.num_rows), 1):
                yield TypedRow(values, number, str(path))


def frame_rows(source: Any) -> Iterator[Row] | None:
    """None if it is none of these libraries' tables. No library is imported to find that out."""
    if is_instance(source, "pandas", "DataFrame"):
        return _numbered(_from_pandas(source))
    if is_instance(source, "polars", "DataFrame", "LazyFrame"):
        return _numbered(_from_polars(source))
    if is_instance(source, "pyarrow", "Table", "RecordBatch"):
        return _numbered(_with_range_index(_from_batches([source]), source.schema, len(source)))
    if is_instance(source, "pyarrow", "RecordBatchReader"):
        return _numbered(_from_batches(source))
    if is_instance(source, "pyarrow.dataset", "Dataset", "Scanner"):
        return _numbered(_from_arrow_dataset(source))
    if is_instance(source, "ray.data", "Dataset", "DataIterator"):
        return _numbered(_from_ray(source))
    return None


def _numbered(rows: _Values) -> Iterator[Row]:
    with library_errors("the data set"):
        for number, values in enumerate(rows, 1):
            yield TypedRow(values, number)


def _from_pandas(frame: Any) -> _Values:
    levels = [frame.index.get_level_values(level) for level, name in enumerate(frame.index.names) if name is not None]
    # set_index(drop=False) leaves the same values in a column.
    levels = [level for level in levels if not (level.name in frame and frame[level.name].array.equals(level.array))]
    names = [*(level.name for level in levels), *frame.columns]
    check_distinct(names, _NAME)
    for cells in zip(*levels, *(column for _, column in frame.items()), strict=True):
        yield dict(zip(names, cells, strict=True))


def _from_polars(frame: Any) -> _Values:
    for batch in frame.collect_batches() if is_instance(frame, "polars", "LazyFrame") else [frame]:
        yield from batch.iter_rows(named=True)


def _from_arrow_dataset(dataset: Any) -> _Values:
    yield from _from_batches(dataset.to_batches())


def _from_ray(dataset: Any) -> _Values:
    # Ray would start itself, open to the network, and the data would be gone with the Ray that held it.
    if not sys.modules["ray"].is_initialized():
        raise DatasetError(
            "The Ray on which this data set was made has stopped. Call teamtape.connect(), and then make it again."
        )
    yield from _from_batches(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def _from_batches(batches: Iterable[Any], where: str = _NAME) -> _Values:
    for batch in batches:
        check_distinct(batch.schema.names, where)
        # pandas saves an index that has no name under one of these.
        named = batch.select([name for name in batch.schema.names if not name.startswith("__index_level_")])
        for start in range(0, len(named), _BATCH_ROWS):
            yield from named.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict")


def _with_range_index(rows: _Values, schema: Any, count: int) -> _Values:
    """pandas saves an index of evenly spaced numbers in the schema, and not as a column."""
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        is_named_range = isinstance(index, dict) and index["name"] is not None
        if is_named_range and len(labels := range(index["start"], index["stop"], index["step"])) == count:
            return ({index["name"]: label, **row} for label, row in zip(labels, rows, strict=True))
    return rows
