"""Sketches: what a user tells the solver about the plan they want."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from synth.arrays import Bools, Ints, group_rows, positions_within
from synth.errors import InfeasibleError, InputError
from synth.files import StrPath
from synth.kinds import Kind
from synth.schedule import Schedule
from synth.shifts import Shifts
from synth.solve.sketch_files import Rotation, read_sketch_file
from synth.topology.model import Cluster, LinkKind
from synth.units import counted

Pairs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Sketch:
    """Constraints on a plan. `Sketch()` constrains nothing."""

    source: str = "the sketch"
    nodes: int | None = None
    relays: Pairs | None = None  # (sender, receiver) by index in their nodes: who may use the network
    forbidden: Pairs = ()  # of ranks, in both directions
    forbidden_in_node: Pairs = ()  # the same by index, in every node
    symmetry: tuple[Rotation, ...] | None = None  # None: whatever is found
    chunks: int | None = None  # per rank; per pair in an all-to-all; in all for broadcast and reduce
    max_blocks: int | None = None
    max_channels: int | None = None
    warnings: tuple[str, ...] = ()

    def split(self, kind: Kind, ranks: int) -> int | None:
        """`chunks` as the `split` of a `Collective`."""
        return self.chunks and self.chunks * (ranks if kind is Kind.ALLREDUCE else 1)

    def allows(self, cluster: Cluster, src: Ints, dst: Ints) -> Bools:
        """Whether the sketch lets `src` send to `dst`, be there a path or not. The arguments broadcast."""
        src, dst = np.broadcast_arrays(src, dst)
        allowed = np.array(~np.isin(src * cluster.ranks + dst, self._forbidden_keys(cluster)))
        if self.relays is not None:
            local = _index_in_node(cluster)
            apart = cluster.node_of_rank[src] != cluster.node_of_rank[dst]
            doubtful = allowed & apart & ~self._relay_table(local)[local[src], local[dst]]
            paths = cluster.paths(src[doubtful], dst[doubtful])
            allowed[doubtful] = paths.reachable & (paths.kind != LinkKind.NETWORK)
        return allowed

    def symmetry_for(self, cluster: Cluster) -> Shifts:
        """The symmetry that the sketch asks for, or else the part of the cluster's that it leaves."""
        if self.symmetry is not None:
            return self._requested_symmetry(cluster)
        whole, ranks = cluster.symmetry, np.arange(cluster.ranks)
        generators, stride = [], whole.order
        for length in whole.axes:
            stride //= length
            for distance in (d for d in range(1, length) if length % d == 0):
                image = whole.apply(np.array(distance * stride), ranks)
                if self._broken_by(cluster, image) is None:
                    generators.append((image, length // distance))
                    break
        if math.prod(order for _, order in generators) == whole.order:
            return whole
        return Shifts(_grid(cluster.ranks, generators))

    def key_broken_by(self, cluster: Cluster, schedule: Schedule) -> str | None:
        """The first key that a schedule does not follow, but for the budgets, which bind its lowering."""
        if self.split(schedule.collective.kind, cluster.ranks) not in (None, schedule.collective.split):
            return "chunks"
        is_kept = np.array_equal(schedule.symmetry.grid, self.symmetry_for(cluster).grid)
        moves = schedule.moves if is_kept else schedule.expanded.moves
        for key, alone in self._on_pairs().items():
            if not alone.allows(cluster, moves.src, moves.dst).all():
                return key
        for rotation in () if is_kept else self.symmetry or ():
            image = _image(rotation, cluster.ranks)
            rotated = replace(moves, src=image[moves.src], dst=image[moves.dst]).sorted()
            if not np.array_equal(rotated.columns[:3], moves.columns[:3]):
                return "symmetry"
        return None

    def is_one_way(self, cluster: Cluster) -> bool:
        """Whether some GPU may send over the network to one that may not send back."""
        if self.relays is None or cluster.nodes == 1:
            return False
        return set(self.relays) != {(to, sender) for sender, to in self.relays}

    def check(self, cluster: Cluster, kind: Kind, root: int = 0) -> None:
        """Refuse a sketch that was written for another cluster, or that no plan can follow."""
        self._check_names(cluster)
        if kind is Kind.ALLTOALLV:
            raise InputError("A sketch does not apply to alltoallv. Leave it out.")
        if self.symmetry and self.symmetry_for(cluster).order > 1 and kind.rooted:
            raise self.impossible("symmetry", f"it moves the root of the {kind}", "Remove it")
        if (cut := self._cut(cluster, kind, root)) and not Sketch()._cut(cluster, kind, root):
            given = self._on_pairs()
            culprit = next((key for key, alone in given.items() if alone._cut(cluster, kind, root)), None)
            keys = culprit or "` together with `".join(given)
            reason = f"no route is left from rank {cut[0]} to rank {cut[1]}"
            raise self.impossible(keys, reason, "Allow more pairs that the cluster connects")

    def _on_pairs(self) -> dict[str, Sketch]:
        """Each key that rules out pairs, as a sketch of its own."""
        sketches = {
            "relays": Sketch(relays=self.relays),
            "forbidden": Sketch(forbidden=self.forbidden),
            "forbidden_in_node": Sketch(forbidden_in_node=self.forbidden_in_node),
        }
        return {key: alone for key, alone in sketches.items() if alone != Sketch()}

    def _check_names(self, cluster: Cluster) -> None:
        if self.nodes not in (None, cluster.nodes):
            raise InputError(
                f"{self.source} is for {counted(self.nodes, 'node')}, but the cluster has {cluster.nodes}. "
                f"Give --nodes {self.nodes}, or change the sketch."
            )
        per_node = int(_index_in_node(cluster).max()) + 1
        for key, count, what in (
            ("relays", per_node, "a node's GPUs"),
            ("forbidden_in_node", per_node, "a node's GPUs"),
            ("forbidden", cluster.ranks, "the cluster's ranks"),
        ):
            if (highest := max(map(max, getattr(self, key) or [[0]]))) >= count:
                raise InputError(
                    f"{self.source}: `{key}` names {highest}, but {what} are 0 to {count - 1}. Correct it."
                )

    def _cut(self, cluster: Cluster, kind: Kind, root: int) -> tuple[int, int] | None:
        """Two ranks between which data must travel and cannot."""
        directions = {Kind.BROADCAST: [1], Kind.SCATTER: [1], Kind.REDUCE: [-1], Kind.GATHER: [-1]}
        for direction in directions.get(kind, [1, -1]):
            reached, missing = [root], np.delete(np.arange(cluster.ranks), root)
            while reached and len(missing):
                src, dst = (np.full_like(missing, reached.pop()), missing)[::direction]
                found = cluster.paths(src, dst).reachable & self.allows(cluster, src, dst)
                reached, missing = reached + missing[found].tolist(), missing[~found]
            if len(missing):
                return (root, int(missing[0])) if direction == 1 else (int(missing[0]), root)
        return None

    def _requested_symmetry(self, cluster: Cluster) -> Shifts:
        ranks, generators = np.arange(cluster.ranks), []
        for rotation in self.symmetry or ():
            group = rotation.group or cluster.ranks
            what = f"a rotation by {rotation.offset} in groups of {group} ranks"
            if cluster.ranks % group:
                raise self.impossible("symmetry", f"{what} does not fit {cluster.ranks} ranks", "Correct it")
            image = _image(rotation, cluster.ranks)
            if broken := self._broken_by(cluster, image) or _unlike_itself(cluster, image):
                raise self.impossible("symmetry", f"{what} does not map {broken} onto itself", "Remove it")
            if rotation.offset % group:
                generators.append((group, image, group // math.gcd(rotation.offset, group)))
        outermost_first = [(image, order) for _, image, order in sorted(generators, key=lambda g: -g[0])]
        if math.prod(order for _, order in outermost_first) <= cluster.ranks:
            grid = _grid(cluster.ranks, outermost_first)
            if np.array_equal(np.sort(grid.ravel()), ranks) and all(
                np.array_equal(image[grid], np.roll(grid, -1, axis + 1))
                for axis, (image, _) in enumerate(outermost_first)
            ):
                return Shifts(grid)
        raise self.impossible("symmetry", "its rotations are not independent", "Give one for each level")

    def _broken_by(self, cluster: Cluster, image: Ints) -> str | None:
        """The constraint that a permutation of the ranks does not preserve."""
        keys = self._forbidden_keys(cluster)
        if not np.isin(
            image[keys // cluster.ranks] * cluster.ranks + image[keys % cluster.ranks], keys
        ).all():
            return "the set of forbidden pairs"
        if self.relays is not None and cluster.nodes > 1:
            local = _index_in_node(cluster)
            table, sample = self._relay_table(local), group_rows(local, local[image])[0]
            before, after = local[sample], local[image[sample]]
            if not np.array_equal(table[np.ix_(before, before)], table[np.ix_(after, after)]):
                return "the set of relays"
        return None

    def _forbidden_keys(self, cluster: Cluster) -> Ints:
        pairs = [np.array(self.forbidden, np.int64).reshape(-1, 2)]
        if self.forbidden_in_node:
            local = _index_in_node(cluster)
            rank_at = np.full((cluster.nodes, max(local.max(), np.max(self.forbidden_in_node)) + 1), -1)
            rank_at[cluster.node_of_rank, local] = np.arange(cluster.ranks)
            in_nodes = rank_at[:, np.array(self.forbidden_in_node)].reshape(-1, 2)
            pairs.append(in_nodes[(in_nodes >= 0).all(axis=1)])
        first, second = np.concatenate(pairs).T
        return np.concatenate([first * cluster.ranks + second, second * cluster.ranks + first])

    def _relay_table(self, local: Ints) -> Bools:
        table = np.zeros((local.max() + 1,) * 2, np.bool_)
        pairs = np.array(self.relays, np.int64).reshape(-1, 2)
        table[tuple(pairs[pairs.max(axis=1) < len(table)].T)] = True
        return table

    def impossible(self, key: str, reason: str, remedy: str) -> InfeasibleError:
        return InfeasibleError(f"No plan can follow `{key}` in {self.source}: {reason}. {remedy}.")


def read_sketch(path: StrPath) -> Sketch:
    """The sketch in a TOML file of ours, or in TACCL's JSON."""
    file, warnings = read_sketch_file(path)
    relays = None
    if isinstance(file.relays, dict):
        relays = tuple((sender, to) for sender, receivers in file.relays.items() for to in receivers)
    elif file.relays is not None:
        relays = tuple((sender, to) for sender in file.relays for to in file.relays)
    return Sketch(
        str(path),
        file.nodes,
        relays,
        file.forbidden,
        file.forbidden_in_node,
        file.symmetry,
        file.chunks,
        file.max_blocks,
        file.max_channels,
        warnings,
    )


def _image(rotation: Rotation, count: int) -> Ints:
    """Where a rotation takes each of `count` ranks."""
    ranks, group = np.arange(count), rotation.group or count
    return ranks - ranks % group + (ranks + rotation.offset) % group


def _index_in_node(cluster: Cluster) -> Ints:
    local = np.empty(cluster.ranks, np.int64)
    local[np.argsort(cluster.node_of_rank, kind="stable")] = positions_within(
        np.bincount(cluster.node_of_rank)
    )
    return local


def _unlike_itself(cluster: Cluster, image: Ints) -> str | None:
    """A name for the cluster if the permutation changes who reaches whom, or over what kind of link."""
    whole, ranks = cluster.symmetry, np.arange(cluster.ranks)
    if np.array_equal(image, whole.apply(whole.offset(image[whole.representatives[0]]), ranks)):
        return None
    for rank in range(cluster.ranks):
        src, dst = np.full(cluster.ranks - 1, rank), np.delete(ranks, rank)
        before, after = cluster.paths(src, dst), cluster.paths(image[src], image[dst])
        if not np.array_equal((before.kind + 1) * before.reachable, (after.kind + 1) * after.reachable):
            return "the cluster"
    return None


def _grid(ranks: int, generators: list[tuple[Ints, int]]) -> Ints:
    """The orbits under some permutations of given orders, with one axis for each."""
    images = np.concatenate([np.arange(ranks), *(image for image, _ in generators)])
    graph = coo_array((np.ones(len(images)), (np.arange(len(images)) % ranks, images)))
    grid: Ints = np.sort(np.unique(connected_components(graph, directed=False)[1], return_index=True)[1])
    for image, order in generators:
        layers = [grid]
        for _ in range(order - 1):
            layers.append(image[layers[-1]])
        grid = np.stack(layers, axis=-1)
    return grid
