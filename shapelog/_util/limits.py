"""Bounds on what a file may ask for, each well above anything real."""

from typing import Any

MAX_ROWS = 5_000_000  # of one log file or folder; reading takes up to 2.5 KB of memory for each
MAX_FILE_BYTES = 4 << 30  # of one file, after decompression
MAX_TEXT_BYTES = 64 << 20  # of an imported file that is no trace, and of one value in a trace
MAX_NESTING = 32  # of lists within one argument
MAX_TENSOR_BYTES = 1 << 40  # of one rebuilt tensor
_VALUE_BYTES = 8  # of a number, or of a text's offset


class OverLimit(ValueError):
    """A file is sound, but larger than shapelog reads."""


def check_parquet_size(source: Any) -> None:
    """Refuse an Arrow file object that would unpack to too much, without unpacking it.

    A footer gives the size of the encoded values. Text can be far longer than its encoding, so it
    is measured wherever the footer leaves room for doubt.
    """
    import pyarrow.parquet as pq

    footer = pq.read_metadata(source)
    if footer.num_rows > MAX_ROWS:
        raise OverLimit(f"holds {footer.num_rows:,} rows, over the limit of {MAX_ROWS:,}")
    known, doubts = 0, []
    for group in range(footer.num_row_groups):
        for place in range(footer.num_columns):
            chunk = footer.row_group(group).column(place)
            width = max(footer.schema.column(place).length, _VALUE_BYTES)
            known += max(chunk.total_uncompressed_size, chunk.num_values * width)
            is_packed = any("DICT" in e or e == "DELTA_BYTE_ARRAY" for e in chunk.encodings)
            if chunk.physical_type == "BYTE_ARRAY" and is_packed:
                doubts.append((chunk.num_values * chunk.total_uncompressed_size, group, place))
    doubts.sort()
    in_doubt = sum(most for most, _, _ in doubts)
    while known <= MAX_FILE_BYTES < known + in_doubt:
        most, group, place = doubts.pop()
        in_doubt -= most
        known += _text_bytes(source, footer, group, place)
    if known > MAX_FILE_BYTES:
        raise OverLimit(f"unpacks to over the limit of {MAX_FILE_BYTES:,} bytes")


def _text_bytes(source: Any, footer: Any, group: int, place: int) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    chunk = footer.row_group(group).column(place)
    columns = [chunk.path_in_schema]
    if any(encoding.startswith("DELTA") for encoding in chunk.encodings):  # has no dictionary
        file = pq.ParquetFile(source, metadata=footer)
        return sum(batch.nbytes for batch in file.iter_batches(64, [group], columns))
    file = pq.ParquetFile(source, metadata=footer, read_dictionary=columns)
    total = 0
    for cells in file.read_row_group(group, columns, use_threads=False).column(0).chunks:
        while cells.type.num_fields:
            cells = cells.field(0) if pa.types.is_struct(cells.type) else cells.values
        if pa.types.is_dictionary(cells.type):
            total += pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0
        else:
            total += cells.nbytes
    return total
