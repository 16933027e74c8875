"""The whole weights with which a run began, for pairing them by value."""

from __future__ import annotations

from collections.abc import Collection

from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import Cell, Piece, Shape, recipes
from easy_debug.base.errors import EasyDebugError
from easy_debug.schema.roles import Role
from easy_debug.store.runs.step_reader import Writers
from easy_debug.store.runs.stored_record import StoredRecord


def _pieces(writers: Writers, run: str) -> dict[str, list[Piece]]:
    by_rank: dict[str, dict[int, Piece]] = {}
    for stored in (StoredRecord(record, index) for index, records in writers for record in records):
        # A model that is never called may be the original that a port was loaded from.
        is_used = stored.record.role in (Role.PARAM, Role.BUFFER) and stored.record.module is None
        for leaf in stored.leaves[:1] if is_used else ():
            piece = Piece(stored.stored(leaf), stored.rank, Cell(0, 0), 0, stored.record.layout_of(leaf))
            by_rank.setdefault(stored.record.name, {}).setdefault(stored.rank, piece)
    pieces = {name: list(own.values()) for name, own in by_rank.items()}
    if not pieces or not all(piece.stored.has_value for own in pieces.values() for piece in own):
        raise EasyDebugError(
            f"--by-value needs whole weights, and the first step of {run} has none. "
            "Record it with `easy-debug run --level tensor --steps 0`."
        )
    return pieces


def unsharded(writers: Writers, run: str, remedy: str) -> dict[str, Assembly]:
    """Take the run that is to be translated, rank by rank."""
    weights = {}
    for name, pieces in _pieces(writers, run).items():
        weights[name] = recipes([pieces[0]._replace(layout=None)], Role.PARAM, name)[0].build_plainly()
        ways = recipes(pieces, Role.PARAM, name)
        if (
            not ways
            or ways[0].shape != weights[name].shape
            or (len(ways) > 1 and ways[0].build_plainly().variants > 1 and len(ways[0].shape) > 1)
        ):
            raise EasyDebugError(
                f"--by-value cannot take {run} apart, as its ranks hold shards of {name}. {remedy}"
            )
    return weights


def joined(writers: Writers, run: str, likely: Collection[Shape]) -> dict[str, Assembly]:
    """Plain shards are joined to a shape that the other side has, if they can be."""
    weights = {}
    for name, pieces in _pieces(writers, run).items():
        wholes = [way.build_plainly() for way in recipes(pieces, Role.PARAM, name)]
        if wholes:
            weights[name] = min(
                wholes,
                key=lambda whole: (whole.variants, whole.shape not in likely and whole.shape[::-1] not in likely),
            )
    return weights
