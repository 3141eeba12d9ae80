"""Shards as LDDL writes them, made without seqlab."""

from io import BytesIO
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PIECES = [*SPECIALS, "the", "cat", "sat", "dog", "##s", *map(str, range(2000))]
FIRST_NUMBER = PIECES.index("0")


def npy(values, dtype="uint16"):
    file = BytesIO()
    np.save(file, np.array(values, dtype=dtype))
    return file.getvalue()


def write_rows(path, rows, **options):
    lengths = [len(f"{row['A']} {row['B']}".split()) + 3 for row in rows]
    schema = None if rows else pa.schema({"A": pa.string(), "B": pa.string(), "is_random_next": pa.bool_()})
    table = pa.Table.from_pylist(rows, schema).append_column("num_tokens", pa.array(lengths, pa.uint16()))
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, path, **options)


def write_numbered(folder, *bins, **options):
    """Files of these sizes, in which A is the row's number and B is longer in each bin."""
    numbers = count()
    for bin_id, sizes in enumerate(bins):
        for index, size in enumerate(sizes):
            second = " ".join(["cat"] * (3 + 8 * bin_id))
            rows = [{"A": str(next(numbers)), "B": second, "is_random_next": False} for _ in range(size)]
            write_rows(folder / f"shard-{index}.parquet{f'_{bin_id}' * (len(bins) > 1)}", rows, **options)
    return folder


def numbers_in(batch):
    first, label = (np.asarray(batch[name])[:, 1] for name in ("input_ids", "labels"))
    return (np.where(label < 0, first, label) - FIRST_NUMBER).tolist()
