"""How a job's ranks form groups."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from synth.arrays import Ints
from synth.errors import InputError, unknown_name
from synth.topology.schema import MAX_GPUS

AXES = ("pp", "dp", "ep", "cp", "tp")
"""Megatron-LM's order, outermost first."""

_MAX_AXES = 16


@dataclass(frozen=True)
class Layout:
    """The ranks as a grid, like a DeviceMesh.

    Unless an `order` makes it an axis of its own, an expert group is `ep` ranks in a row of a data-parallel
    group. Then `dp` stands for two axes: `edp`, the ranks that hold the same experts, and `ep`.
    """

    axes: tuple[tuple[str, int], ...]  # outermost first

    @staticmethod
    def of(sizes: Mapping[str, int | None], ranks: int | None, order: Sequence[str] = ()) -> Layout:
        """`ranks` is how many there are room for, if that is known. A `dp` of None is what is left of them.

        `dp` may count the expert groups, or their ranks.
        """
        given = {name: size for name, size in sizes.items() if size is not None}
        if any(size < 1 for size in given.values()):
            raise InputError("A parallel size is not positive. Give each as 1 or more.")
        names = _ordered(given, order)
        nested = 1 if "ep" in order else given.get("ep", 1)
        others = math.prod(size for name, size in given.items() if name != "dp") // nested
        if "dp" not in given and "dp" in names and ranks:
            if ranks % (others * nested):
                raise does_not_divide(given, ranks)
            given["dp"] = ranks // others
        elif given.setdefault("dp", 1) % nested or others * given["dp"] * nested == ranks:
            given["dp"] *= nested
        if others * given["dp"] > MAX_GPUS:
            raise InputError(f"The layout is past the limit of {MAX_GPUS:,} ranks. Lower a parallel size.")
        axes = []
        for name in names:
            if name == "dp" and "ep" not in order:
                axes += [("edp", given["dp"] // nested), ("ep", nested)]
            elif name != "ep" or order:
                axes.append((name, given.get(name, 1)))
        return Layout(tuple(axes))

    @property
    def ranks(self) -> int:
        return math.prod(size for _, size in self.axes)

    def size(self, name: str) -> int:
        return math.prod(self.axes[axis][1] for axis in self._positions(name))

    def groups(self, name: str) -> Ints:
        """[group, member] along an axis, or several such as `dp+cp`; `world` is all of them."""
        inner = self._positions(name)
        grid = np.arange(self.ranks).reshape([size for _, size in self.axes])
        return np.moveaxis(grid, inner, range(-len(inner), 0)).reshape(-1, self.size(name))

    def name_of(self, groups: Ints) -> str | None:
        """The axes along which all these groups lie."""
        for name in self.names():
            if self.size(name) == groups.shape[1] and groups.max() < self.ranks:
                own = self.groups(name)
                row_of_rank = np.argsort(own.ravel()) // own.shape[1]
                if not np.ptp(row_of_rank[groups], axis=1).any():
                    return name
        return None

    def names(self) -> list[str]:
        """Of the axes that have more than one rank, innermost first."""
        named = [name for name, _ in reversed(self.axes)]
        if "edp" in named:
            named.insert(named.index("edp"), "dp")
        return [name for name in named if self.size(name) > 1]

    def __str__(self) -> str:
        return ", ".join(f"{name} {self.size(name)}" for name in self.names() if name != "edp")

    def _positions(self, name: str) -> list[int]:
        own = [axis for axis, _ in self.axes]
        aliases = {"world": own, "dp": ["edp", "ep"], "edp": ["dp"]} | {axis: [axis] for axis in own}
        chosen: set[str] = set()
        for part in re.split(r"\s*[+,]\s*", name.strip()):
            if part not in aliases and part not in AXES:
                raise unknown_name("axis", part, dict.fromkeys([*aliases, *AXES]))
            chosen.update(aliases.get(part, ()))
        return [position for position, axis in enumerate(own) if axis in chosen]


def neighbours(groups: Ints) -> Ints:
    """[pair, end]: each member with the next."""
    return np.stack([groups[:, :-1].ravel(), groups[:, 1:].ravel()], axis=1)


def ranks_text(ranks: Ints) -> str:
    """As a job file lists them."""
    strides = np.unique(np.diff(ranks))
    if len(ranks) > 2 and len(strides) == 1 and strides[0] > 0:
        return f"{ranks[0]}-{ranks[-1]}" + (f":{strides[0]}" if strides[0] > 1 else "")
    return ",".join(map(str, ranks.tolist()))


def does_not_divide(sizes: Mapping[str, int | None], ranks: int) -> InputError:
    layout = " x ".join(f"{name} {size}" for name, size in sizes.items() if size and size > 1) or "one rank"
    return InputError(f"The hosts' {ranks} GPUs do not divide into {layout}. Change a size, or the hosts.")


def _ordered(sizes: Mapping[str, int], order: Sequence[str]) -> Sequence[str]:
    if len(set(order)) < len(order) or len(order) > _MAX_AXES or {"edp", "world"} & set(order):
        raise InputError(f"`order` must name up to {_MAX_AXES} axes, each once, and no edp or world.")
    for name, size in sizes.items():
        if not order and name not in AXES:
            raise InputError(f"{unknown_name('axis', name, AXES)} Or list all axes in `order`.")
        if order and name not in order and size > 1 and not (name == "ep" and "dp" in order):
            raise InputError(f"`order` lacks the axis {name!r}. List all axes, outermost first.")
    for name in order:
        if name not in sizes and name not in AXES:
            raise InputError(f"The axis {name[:40]!r} of `order` has no size. Give it one, as in tp = 8.")
    return order or AXES
