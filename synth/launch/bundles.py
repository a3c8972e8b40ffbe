"""A bundle that `tune`, `bench` or `job` has written, checked for a launch from wherever it now lies."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from synth.costmodel.protocols import unsafe_on_network
from synth.errors import InputError
from synth.files import read_text
from synth.importers import loading
from synth.kinds import Kind
from synth.launch.provision import Provision, require_loadable
from synth.table import Request, Row, Table
from synth.targets.registry import runtime_for
from synth.targets.runtime import Runtime
from synth.topology import catalogue
from synth.tuning import contents, folders
from synth.tuning.cache import compiled_folder
from synth.tuning.choices import read_choices


class _Row(msgspec.Struct):
    collective: Kind
    protocol: str | None = None
    baseline_us: float | None = 0.0  # None: the stock library cannot run
    file: str | None = None


class _Listing(msgspec.Struct):
    """What a launch needs of `table.json`."""

    format: int
    target: str
    ranks: int
    nodes: int
    dtype: str
    queue_pairs: int
    rows: list[_Row]
    cluster: str = ""
    settings: dict[str, str] = {}  # further variables that its times rest on
    warnings: list[str] = []  # about its plans
    checksums: dict[str, str] = {}  # of the texts that the runtime reads besides plans


@dataclass(frozen=True)
class StoredBundle:
    folder: Path
    runtime: Runtime
    listing: _Listing
    serves: bool  # whether its plans reach a job through interception

    @staticmethod
    def at(path: str | os.PathLike[str]) -> StoredBundle:
        folder = Path(path).absolute()
        file = folder / contents.TABLE_FILE
        if not file.exists():
            raise InputError(
                f"{path} has no {file.name}, so is no bundle. Write one with `synth tune` or `synth bench`."
            )
        try:
            listing = msgspec.json.decode(read_text(file), type=_Listing)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{file} is damaged: {error}. Write the bundle again.") from error
        if listing.format != contents.FORMAT:
            raise InputError(
                f"{file} has format {listing.format}, which this release cannot read. Upgrade synth."
            )
        runtime = runtime_for(listing.target)
        serves = bool(read_choices(folder).choices) or runtime.plans_itself
        return StoredBundle(folder, runtime, listing, serves)

    def provision(self) -> Provision:
        """For a runtime that reads the folder itself. A plan that differs on one node would hang the job."""
        folder, runtime, listing = self.folder, self.runtime, self.listing
        runtime.check_folder(folder)
        plans = [row.file for row in listing.rows if row.file]
        damaged = [plan for plan in plans if not folders.is_own_plan(folder / plan)]
        damaged += [
            name for name, known in listing.checksums.items() if folders.checksum(folder / name) != known
        ]
        if damaged:
            raise InputError(f"{folder / damaged[0]} is missing or altered. Write the bundle again.")
        table = self._table(_Row(Kind.ALLREDUCE))
        env, withheld = contents.variables(runtime, table, folder, plans, os.environ)
        caveats = runtime.caveats([self._table(row) for row in listing.rows if row.file])
        warnings = [*self._unsafe_protocols(), *listing.warnings, *withheld, *caveats]
        if any(
            not (folder / name).exists() for name in runtime.file_names
        ):  # the first release compiled nothing
            built = {
                str(folder / name): str(path) for name, path in runtime.libraries(compiled_folder()).items()
            }
            env = {name: built.get(value, value) for name, value in env.items()}
        for path in (
            Path(value) for value in env.values() if value.startswith(os.sep) and os.pathsep not in value
        ):
            if not path.exists():
                raise InputError(f"{path} is missing. Write the bundle again.")
            if path.suffix == ".so":
                require_loadable(path)
        return Provision(folder, (table,), "bundle", plans, env, warnings)

    def _table(self, row: _Row) -> Table:
        """As much of one as a runtime needs for its variables and caveats."""
        listing, own = self.listing, Row(schedule=row.file, samples=((0, None, row.baseline_us),))
        request = Request(row.collective, True, self.runtime.name, listing.dtype, "normal")
        return Table(request, listing.ranks, listing.nodes, listing.queue_pairs, (own,))

    def _unsafe_protocols(self) -> list[str]:
        """The first release did not ask the network. A name may mislead, so this only warns."""
        used = {row.protocol for row in self.listing.rows if row.file}
        machine = catalogue.resolve(self.listing.cluster)
        if not (used and self.listing.nodes > 1 and machine and catalogue.node(machine).nics):
            return []
        return [
            f"The bundle uses {protocol}, and {reason}. Write the bundle again."
            for protocol, reason in unsafe_on_network(loading.cluster(machine, nodes=2)).items()
            if protocol in used
        ]
