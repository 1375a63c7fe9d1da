"""How each family of ops runs on a batch. Importing this fills the table in `calls.py`."""

from teletensor._transforms.rules import (
    arithmetic as arithmetic,
    control as control,
    indexing as indexing,
    shaping as shaping,
)
