"""All-to-all in two steps: gather each rail's chunks inside the node, then one message per node and rail."""

from synth.dsl import Algorithm


def alltoall(cluster):
    algorithm = Algorithm(cluster, "alltoall")
    for home in algorithm.nodes:
        for node in algorithm.nodes:
            for rail, destination in enumerate(node):
                relay = home[rail % len(home)]
                for origin in home:
                    chunks = algorithm.chunks(origin, destination)
                    algorithm.copy(chunks, origin, relay)
                    algorithm.copy(chunks, relay, destination)
    return algorithm
