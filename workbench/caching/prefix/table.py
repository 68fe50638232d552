"""A prefix tree and its log as DataFrames."""

from collections.abc import Sequence
from dataclasses import fields
from typing import ClassVar

import pandas as pd

from workbench.caching.prefix.radix import NodeRecord
from workbench.caching.prefix.store import LogEntry
from workbench.display import Shown


class PrefixTable(Shown, pd.DataFrame):
    """A row for each node of a prefix tree, depth first. `.log` has a row for each event."""

    _metadata: ClassVar[list[str]] = ["log", "max_bytes"]
    log: pd.DataFrame
    max_bytes: int

    def to_frame(self) -> pd.DataFrame:
        """The same rows, shown as a plain table."""
        return pd.DataFrame(self)


def prefix_table(nodes: Sequence[NodeRecord], log: Sequence[LogEntry], limit: int) -> PrefixTable:
    """The tree with its text, checkpoints, sizes and hits, and the log."""
    table = PrefixTable(_records(nodes, NodeRecord).astype({"parent": "Int64"}))
    table.log, table.max_bytes = _records(log, LogEntry), limit
    return table


def _records(records: Sequence[object], kind: type) -> pd.DataFrame:
    return pd.DataFrame(map(vars, records), columns=[field.name for field in fields(kind)])
