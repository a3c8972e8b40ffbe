"""`synth topology import`."""

from __future__ import annotations

import click

from synth.cli import options
from synth.cli.output import print_json, print_table


@click.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("--like", metavar="NAME", help="A catalogue node, or a node file, that fills the files' gaps.")
@options.nodes
@options.output("Write the cluster file here.  [default: print it]")
@options.as_json
def command(
    paths: tuple[str, ...], like: str | None, nodes: int | None, output: str | None, as_json: bool
) -> None:
    """Turn other tools' descriptions into a cluster file.

    Give one description of a node (nvidia-smi topo -m, rocm-smi --showtopo, amd-smi topology, NCCL's or
    RCCL's XML, TACCL's JSON), one of a network (Slurm's topology.conf or topology.yaml, ibnetdiscover),
    or one of each. What they do not say comes from --like, or is listed as an assumption.

    \b
    Example:
      nvidia-smi topo -m > node.txt
      synth topology import node.txt /etc/slurm/topology.conf --like ndv5 -o cluster.toml
    """
    from synth.importers.loading import build
    from synth.importers.topology import import_files
    from synth.topology.documents import format_description, write_cluster_file

    imported = import_files(paths, like, nodes)
    build(imported.description, name=paths[0])  # never write a file that cannot be used
    totals = {"gpus": imported.gpus, "nodes": imported.nodes, "nics": imported.nics}
    if output:
        write_cluster_file(imported.description, output)
    if as_json:
        print_json(totals | {"assumptions": imported.description.assumptions, "path": output})
    elif output:
        labels = {"gpus": "GPUs", "nodes": "Nodes", "nics": "NICs"}
        rows = [(labels[key], "not stated" if total is None else total) for key, total in totals.items()]
        print_table(
            [*rows, *(("Assumed", note) for note in imported.description.assumptions), ("Wrote", output)]
        )
    else:
        click.echo(format_description(imported.description), nl=False)
