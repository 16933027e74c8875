"""A record together with the index that it came from, which knows its rank and its files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from easy_debug.base.errors import EasyDebugError
from easy_debug.schema.leaf import Leaf, Signature
from easy_debug.schema.record import Record
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.loose_files import LooseRecord
from easy_debug.store.runs.read_values import DROPPED, StoredLeaf, ValueFile
from easy_debug.tensors import fingerprint


class _DerivedRecord(Record, kw_only=True):
    """It stands in for a record of a run, with leaves that are made of others."""

    original: Record
    stored: dict[str, StoredLeaf]


class StoredRecord(NamedTuple):
    record: Record
    origin: Index

    @property
    def rank(self) -> int:
        return self.origin.rank

    @property
    def leaves(self) -> list[Leaf]:
        return self.record.leaves

    @property
    def source_text(self) -> str | None:
        return self.origin.source_text(*self.record.source_line)

    def type_name(self, leaf: Leaf) -> str:
        """A stand-in has the shape of another step."""
        return leaf.dtype if self.record.stands_in else leaf.type_name

    def value_file(self, leaf: Leaf | None = None) -> ValueFile | None:
        record, index = self
        name = record.file or (leaf.file if leaf else None)
        if not name:
            return None
        excuse = DROPPED if index.was_dropped(record) else None
        return ValueFile(index.place, index.folder + name, record.size, record.frame, excuse)

    def why_no_value(self) -> str:
        record = self.record
        if record.gap is not None:
            return f"not recorded: {record.gap}"
        if record.dropped is not None:
            return f"not kept: {record.dropped}"
        return f"recorded at level {record.level.value}"

    @property
    def original(self) -> Record:
        return self.record.original if isinstance(self.record, _DerivedRecord) else self.record

    def with_leaves(self, leaves: Sequence[StoredLeaf], **changes: Any) -> StoredRecord:
        fields = {name: getattr(self.record, name) for name in Record.__struct_fields__} | changes
        fields["leaves"], stored = [each.leaf for each in leaves], {each.leaf.path: each for each in leaves}
        return StoredRecord(_DerivedRecord(**fields, original=self.original, stored=stored), self.origin)

    def portable_signature(self, leaf: Leaf) -> Signature | None:
        """Return the one that a fingerprint of the leaf would have, or None if that takes a value which is gone."""
        if not (leaf.is_tensor and leaf.digest) or leaf.digest.startswith(fingerprint.DIGEST_PREFIX):
            return leaf.signature
        try:
            return self.stored(leaf).portable_signature()
        except EasyDebugError:
            return None

    def stored(self, leaf: Leaf) -> StoredLeaf:
        if isinstance(self.record, _DerivedRecord):
            return self.record.stored[leaf.path]
        if isinstance(self.record, LooseRecord):
            return StoredLeaf(leaf, None, value=self.record.values[leaf.path])
        file = self.value_file(leaf)
        if file is None:
            return StoredLeaf(leaf, None, self.why_no_value())
        return StoredLeaf(leaf, file, siblings=self.leaves if leaf.offset is None else None)
