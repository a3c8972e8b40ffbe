"""Clusters for the solver's tests."""

from hypothesis import strategies as st

import synth


def from_text(folder, text):
    (folder / "cluster.toml").write_text(f"format = 1\n{text}")
    return synth.cluster(folder / "cluster.toml")


def link_list(folder, gpus, links):
    """`links` holds (a, b, GB/s), where an end is a GPU's number or "leaf"."""
    names = [[end if end == "leaf" else f"gpu{end}" for end in link[:2]] for link in links]
    rows = [
        f'{{ between = {ends}, bandwidth = "{link[2]} GB/s" }}'
        for ends, link in zip(names, links, strict=True)
    ]
    switches = ["leaf"] if any("leaf" in ends for ends in names) else []
    return from_text(
        folder, f'gpu = "a100"\ngpus = {gpus}\nswitches = {switches}\nlinks = [{", ".join(rows)}]'
    )


def with_faults(folder, nodes, fabric, faults):
    rows = "".join(f'"{part}" = {share}\n' for part, share in faults.items())
    return from_text(folder, f'node = "ndv4"\nnodes = {nodes}\n[fabric]\nkind = "{fabric}"\n[faults]\n{rows}')


@st.composite
def connected_links(draw, max_gpus=7):
    gpus, rates = draw(st.integers(2, max_gpus)), st.sampled_from([12.5, 25, 50, 100])
    pairs = {(draw(st.integers(0, gpu - 1)), gpu) for gpu in range(1, gpus)}
    pairs |= draw(
        st.sets(st.tuples(*[st.integers(0, gpus - 1)] * 2).filter(lambda p: p[0] < p[1]), max_size=8)
    )
    links = [(a, b, draw(rates)) for a, b in sorted(pairs)]
    on_leaf = draw(st.sets(st.integers(0, gpus - 1)))
    return gpus, links + [(gpu, "leaf", draw(rates)) for gpu in sorted(on_leaf) if len(on_leaf) > 1]
