"""What a table is, and the stores that hold its rows."""

from recloom.embedding.store.base import Store
from recloom.embedding.store.file import FileStore
from recloom.embedding.store.memory import MemoryStore
from recloom.embedding.store.table import Table


def store_for(table: Table, seed: int) -> Store:
    """Choose the kind of store that a table's declaration asks for."""
    return MemoryStore(table, seed) if table.path is None else FileStore(table, seed)
