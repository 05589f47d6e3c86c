"""Opening a Parquet file and reading its columns, whether it holds images or only their labels."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rich.filesize import decimal

from gan_ddp.data.limits import MAX_PACKED_BYTES, check_count, memory_for
from gan_ddp.errors import UserError, first_line

_MOST_GROWTH = 20  # Encoded images hardly compress.


@contextmanager
def reading_parquet(title: object) -> Iterator[None]:
    from pyarrow import ArrowException

    try:
        with memory_for(title):
            yield
    except UserError:
        raise
    except (OSError, ValueError, OverflowError, ArrowException) as error:
        raise UserError(f"Cannot read '{title}' as Parquet: {first_line(error)}. Fetch it again.") from error


def open_parquet(title: Path | str, content: BinaryIO | None = None) -> Any:
    from pyarrow.parquet import ParquetFile

    with reading_parquet(title):
        file = ParquetFile(content or title, buffer_size=2**20, pre_buffer=False)
        file.schema_arrow.names  # noqa: B018  Damage there shows only now.
    check_count(file.metadata.num_rows, title)
    return file


def unpacked_bytes(title: object, file: Any, group: int, columns: list[str]) -> int:
    """What some columns of a row group take. A page is unpacked whole, and only its group's size is on record."""
    found = file.metadata.row_group(group)
    chunks = [found.column(place) for place in range(found.num_columns)]
    chunks = [chunk for chunk in chunks if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns)]
    size = sum(chunk.total_uncompressed_size for chunk in chunks)
    packed = sum(chunk.total_compressed_size for chunk in chunks)
    if size > MAX_PACKED_BYTES and (size > MAX_PACKED_BYTES * found.num_rows or size > _MOST_GROWTH * packed):
        raise UserError(
            f"A row group of '{title}' unpacks from {decimal(packed)} to {decimal(size)}, over the limit of "
            f"{decimal(MAX_PACKED_BYTES)}. Save it in smaller row groups, with images as PNG or JPEG."
        )
    return size


def read_columns(title: object, file: Any, columns: list[str]) -> dict[str, list[Any]]:
    with reading_parquet(title):
        for group in range(file.num_row_groups):
            unpacked_bytes(title, file, group, columns)
        return file.read(columns).to_pydict()


def class_names(file: Any, column: str | None) -> list[str]:
    """Hugging Face keeps them in each file's schema."""
    try:
        return list(
            map(str, json.loads(file.schema_arrow.metadata[b"huggingface"])["info"]["features"][column]["names"])
        )
    except (KeyError, TypeError, ValueError, RecursionError):
        return []
