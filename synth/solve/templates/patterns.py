"""Textbook trees over members 0, 1, ... count - 1, rooted at 0: each gives the parent of a member."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from synth.arrays import Ints

Pattern = Callable[[Ints, Ints], Ints]


def star(member: Ints, count: Ints) -> Ints:
    return np.zeros_like(member)


def chain(member: Ints, count: Ints) -> Ints:
    return member - 1


def two_chains(member: Ints, count: Ints) -> Ints:
    """Both ways round a ring."""
    return np.where(member <= count // 2, member - 1, (member + 1) % count)


def binary(member: Ints, count: Ints) -> Ints:
    """A binary tree whose subtrees are ranges of members, and whose leaves are the odd ones."""
    bit = member & -member
    above = (member ^ bit) | (bit << 1)
    return np.where(above < count, above, member ^ bit)


def radix(base: int) -> Pattern:
    """Each stage multiplies the holders by `base`. Base 2 is the binomial tree of recursive doubling."""
    return partial(_without_leading_digit, base)


def _without_leading_digit(base: int, member: Ints, count: Ints) -> Ints:
    powers = base ** np.arange(int(member.max(initial=1)).bit_length() // (base.bit_length() - 1) + 1)
    return member % powers[np.maximum(np.searchsorted(powers, member, side="right") - 1, 0)]
