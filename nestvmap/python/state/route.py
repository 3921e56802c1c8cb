"""A walk as a few steps, each of which reads many objects at the speed of C.

A later call follows the route to the same places, and checks that a walk would go the same way. A
route holds classes, modules and their functions, and none of the user's data.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple

from nestvmap.python.state import mentions, readers
from nestvmap.python.state.reach import USED, Read, Walk
from nestvmap.python.state.readers import Reader

Pick = Callable[[list[Any]], Sequence[Any]]


def _picker(places: Sequence[int]) -> Pick:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Step(NamedTuple):
    reader: Reader
    places: list[int]  # of its holders, among the objects found so far
    pick: Pick
    names: list[str]  # for a look-up
    counts: list[int]  # of what each holder has
    lengths: list[int]  # as the reader gives them
    kinds: list[type]
    start: int  # the place of the first object that it finds


class Route:
    def __init__(self, walk: Walk, roots: int) -> None:
        self._order = [*range(roots), *walk.fixed]  # the walk's places, in the order of the steps
        self._root_kinds = list(map(type, walk.found[:roots]))
        self._fixed = [walk.found[place] for place in walk.fixed]
        self.steps: list[Step] = []
        self.unshown: list[Step] = []  # those that the referents of `pick_shown` do not cover
        at = {place: i for i, place in enumerate(self._order)}
        for reads in _waves(walk, self._order):
            self._add_step(walk, reads, at)
            self.unshown += self.steps[-1:] * (not _is_shown(walk, reads[0]))
        self._known = _picker([at[i] for i in walk.known]), [walk.found[i] for i in walk.known]
        self._twice = [_picker([at[pair[side]] for pair in walk.twice]) for side in (0, 1)]
        self._large = [
            (at[i], id(walk.found[i]), readers.length(walk.found[i])) for i in walk.large
        ]
        self.passes_over = bool(walk.large)  # some container that the code only reads
        self.tables = {at[table.place]: table for table in walk.tables.values()}
        self._pick_tables = _picker(list(self.tables))
        self._table_lengths = [len(table.keys) for table in self.tables.values()]
        own = {
            place: t.keys for place, t in self.tables.items() if place >= roots + len(walk.fixed)
        }
        self._keys = _picker(list(own)), list(chain.from_iterable(own.values()))
        self.stamped = {stamp: [at[i] for i in places] for stamp, places in walk.stamped.items()}
        self.picks = {stamp: _picker(places) for stamp, places in self.stamped.items()}
        self.labels = {at[place]: label for place, label in walk.labels.items()}
        shown = {at[read.holder] for read in walk.reads if _is_shown(walk, read)}
        self.pick_shown = _picker(sorted(shown.union(self.tables)))
        instances = [read.holder for read in walk.reads if read.reader is readers.TABLE]
        self.classes = [(at[place], type(walk.found[place])) for place in instances]
        self.places: dict[type, list[int]] = {}  # by the class of what is there, which never varies
        for place, i in enumerate(self._order):
            self.places.setdefault(type(walk.found[i]), []).append(place)
        self.large = [at[place] for place in walk.large]
        again = {first for first, _ in walk.twice} | walk.within
        self.named_once = [
            at[p] for p in walk.labels.keys() - again if type(walk.found[p]) in (list, dict)
        ]
        self.works_out_names = walk.works_out_names
        self.opaque = [at[place] for place in walk.opaque]
        self.codes = list(walk.codes)
        self.own_codes = [code for code, way in walk.codes.items() if way]  # with their globals
        self.functions, self.large_packages = walk.functions, walk.large_packages
        self.passed_over = [at[place] for place in walk.large]
        self.names, self.families = frozenset(walk.names), walk.families
        self.effects, self.too_large = walk.effects, walk.too_large
        self.lasting = walk.lasting or bool(self.effects)  # it may do what cannot be taken back

    def _add_step(self, walk: Walk, reads: list[Read], at: dict[int, int]) -> None:
        reader, places, start = (
            reads[0].reader,
            [at[read.holder] for read in reads],
            len(self._order),
        )
        held = [place for read in reads for place in read.held]
        self._order += held
        at.update(zip(held, range(start, len(self._order))))
        counts, names = [len(read.held) for read in reads], [read.name for read in reads]
        kinds = [type(walk.found[place]) for place in held]
        lengths = reader.lengths(counts)
        self.steps.append(
            Step(reader, places, _picker(places), names, counts, lengths, kinds, start)
        )

    def take_from(self, walk: Walk) -> list[Any]:
        """The objects along the route, as the walk that it comes from has found them."""
        order, self._order = self._order, []
        return list(map(walk.found.__getitem__, order))

    def follow(self, roots: list[Any]) -> list[Any] | None:
        """The objects along the route, or None if a walk from these roots would go another way."""
        if list(map(type, roots)) != self._root_kinds:
            return None
        found = roots + self._fixed
        for reader, _, pick, names, _, lengths, kinds, _ in self.steps:
            now, held = reader(pick(found), names)
            if now != lengths or list(map(type, held)) != kinds:
                return None
            found += held
        same = (
            all(map(is_, self._known[0](found), self._known[1]))
            and all(map(is_, self._twice[0](found), self._twice[1](found)))
            and not any(self.new_entries(found))
            and list(chain.from_iterable(map(dict.keys, self._keys[0](found)))) == self._keys[1]
            and all((id(found[i]), readers.length(found[i])) == (x, n) for i, x, n in self._large)
        )
        return found if same else None

    def may_write(self, name: str) -> bool:
        """Whether any code may write to the container of this name, or to what it holds."""
        uses = mentions.uses(self.codes, name)
        return self.works_out_names or not (
            uses and all(mentions.only_reads(*use, deep=True) for use in uses)
        )

    def new_entries(self, found: list[Any]) -> Iterator[tuple[int, str]]:
        """The place of a table and a name, for each that a walk would follow and has not."""
        tables = self._pick_tables(found)
        if list(map(dict.__len__, tables)) != self._table_lengths:
            for (place, table), own in zip(self.tables.items(), tables):
                whole = table.family in self.families
                for key in (
                    dict.keys(own) - table.keys if len(table.keys) != dict.__len__(own) else ()
                ):
                    if key in self.names or (whole and str(key)[:2] != "__"):
                        yield place, key


def _is_shown(walk: Walk, read: Read) -> bool:
    """Whether one list of the referents of many holders would show a change to this.

    It hides a new key for a value, and a move to the next container. Neither befalls a module.
    """
    is_items = type(read.reader) is readers.Items
    return read.reader in readers.SHOWN or (is_items and walk.labels[read.holder] in USED)


def _waves(walk: Walk, given: list[int]) -> list[list[Read]]:
    """The reads by their distance from what is given, and then by reader."""
    depths = dict.fromkeys(given, 0)
    waves: dict[tuple[int, Reader, bool], list[Read]] = defaultdict(list)
    for read in walk.reads:
        waves[depths[read.holder], read.reader, _is_shown(walk, read)].append(read)
        depths.update(dict.fromkeys(read.held, depths[read.holder] + 1))
    return [waves[key] for key in sorted(waves, key=itemgetter(0))]
