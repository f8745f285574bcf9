"""Tables of numbers in .npy, .npz, .safetensors, Parquet and text files, read and written in chunks."""

from monge_dist.data.tables.formats import open_embeddings, open_sheet, open_table, table_writer
from monge_dist.data.tables.table import Table, check_embeddings, require_directions

__all__ = [
    "Table",
    "check_embeddings",
    "open_embeddings",
    "open_sheet",
    "open_table",
    "require_directions",
    "table_writer",
]
