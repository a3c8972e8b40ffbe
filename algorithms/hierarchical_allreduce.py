"""Allreduce by levels: sum inside each node, sum along each rail, and hand the result back the same way."""

from synth.dsl import Algorithm


def allreduce(cluster):
    split = 1 << (cluster.ranks - 1).bit_length()  # a power of two divides the usual message sizes
    algorithm = Algorithm(cluster, "allreduce", split=split)
    nodes = algorithm.nodes
    for chunk in algorithm.chunks():
        index, home = divmod(chunk * cluster.ranks // split, len(nodes))
        rail = [node[index % len(node)] for node in nodes]
        for node, relay in zip(nodes, rail, strict=True):
            algorithm.reduce(chunk, node, relay)
        algorithm.reduce(chunk, rail, rail[home])
        algorithm.copy(chunk, rail[home], rail)
        for node, relay in zip(nodes, rail, strict=True):
            algorithm.copy(chunk, relay, node)
    return algorithm
