"""The machine: its graph, fabrics, faults and symmetry, and the files that describe it."""
