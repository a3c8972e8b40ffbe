"""The traffic of an uneven all-to-all, from files and arrays as people have them."""

from synth.importers.matrices.traffic import Table, read_traffic

__all__ = ["Table", "read_traffic"]
