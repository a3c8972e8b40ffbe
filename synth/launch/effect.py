"""The work of a launch: choose a runtime, provide what it reads, set its variables, and say what holds."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from synth.errors import InputError
from synth.files import require_writable, write_text
from synth.importers import loading
from synth.importers.topology.checking import machine_warnings
from synth.launch import installed
from synth.launch.bundles import StoredBundle
from synth.launch.provision import Provision, provide
from synth.launch.scale import job_cluster, require_counted_nodes, scale_warnings, size_warnings
from synth.launch.setup import Options, Setup
from synth.table import parse_effort, tuned_kinds
from synth.targets.runtime import Runtime
from synth.targets.serving import CLUSTER_FILE, INTERCEPT, VARIABLE, Serving, is_first_rank
from synth.topology import catalogue
from synth.topology.documents import format_description
from synth.topology.launchers import Job
from synth.topology.model import Cluster
from synth.tuning.cache import spare_cache, users_cache
from synth.tuning.tables import Supply
from synth.tuning.workers import Workers
from synth.units import counted, parse_dtype

_exported: dict[str, str] = {}
"""So that a second launch can tell its predecessor's variables from the user's."""


class Launch:
    """Making one checks the request."""

    def __init__(self, options: Options, job: Job | None) -> None:
        self.options, self.job, self.warnings = options, job, list[str]()
        self._unsaid: list[str] = []
        self.environ = {name: value for name, value in os.environ.items() if _exported.get(name) != value}
        self.kinds, self.effort = tuned_kinds(options.collectives), parse_effort(options.effort)
        self.dtype = parse_dtype(options.dtype)
        spec = options.cluster
        is_folder = isinstance(spec, str | os.PathLike) and Path(spec).is_dir()
        is_name = isinstance(spec, str) and (spec.lower() == installed.AUTO or catalogue.resolve(spec))
        self.bundle = StoredBundle.at(spec) if is_folder and not is_name else None  # type: ignore[arg-type]
        self.cluster = self._cluster()
        self.runtime = self._runtime()
        self.serves = (
            self.bundle.serves if self.bundle else self.runtime.plans_itself or self.runtime.has_engine
        )
        if options.force and not self.serves:
            raise InputError(f"{self.runtime.name} plans serve no calls of torch's. Leave out --force.")
        if options.record is not None and is_first_rank():
            require_writable(options.record)

    def put_in_effect(self) -> Setup:
        runtime, cluster = self.runtime, self.cluster
        self._check_machine()
        if runtime.is_installed(self.environ) is False:
            self._say()  # before the work of writing plans that will not run
        provision = None if runtime.plans_itself else self._provision()
        folder, serving = self._serving()
        wanted = {
            **(self.bundle.listing.settings if self.bundle else {}),
            **(provision.env if provision else {}),
        }
        if serving:
            wanted |= {VARIABLE: serving.encode()} | ({INTERCEPT: "1"} if self.options.intercept else {})
        kept = _export(wanted)
        env = {name: os.environ[name] for name in wanted}
        intercepts = self._intercepts(INTERCEPT in wanted)
        if intercepts is not True and not self.serves and serving and intercepts:
            self._warn([f"No calls will be recorded, since {intercepts}"])
        scale = cluster or (self.bundle.listing if self.bundle else None)
        assert scale is not None
        nodes, ranks = scale.nodes, scale.ranks
        source = provision.source if provision else "bundle" if serving and serving.bundle else "job"
        path = provision.folder if provision else self.bundle.folder if self.bundle else folder
        name = cluster.name if cluster and not self.bundle else str(self.options.cluster)
        where = f"{name}, {counted(nodes, 'node')}, {counted(ranks, 'rank')}"
        overruled = any(not name.startswith("NCCL_IB_") for name in kept)
        if runtime.has_engine and not runtime.is_installed(self.environ):
            intercepts = f"Python cannot import {runtime.name}"
        parts = self._served(serving.targets, intercepts, where, overruled) if serving and self.serves else []
        if provision:
            parts += self._loaded(provision, f"for {where} (source: {source})", overruled)
        if kept:
            parts.insert(1, f"your {', '.join(kept)} kept{', which takes precedence' * overruled}")
        message = " ".join(f"synth: {'; '.join(parts)}".splitlines()).removesuffix(".") + "."
        self._warn(provision.warnings if provision else ())
        self._say(*[message] * is_first_rank())
        return Setup(message, runtime.name, nodes, ranks, source, path, env, tuple(self.warnings))

    def _cluster(self) -> Cluster | None:
        """None for a bundle that a runtime reads by itself."""
        options, bundle = self.options, self.bundle
        if bundle and not bundle.serves:
            if options.nodes not in (None, bundle.listing.nodes) or options.fabric or options.hosts:
                raise InputError(
                    "This bundle's plans are for its own cluster. Leave out --nodes, --fabric and --hosts."
                )
            return None
        spec = bundle.folder / CLUSTER_FILE if bundle else options.cluster
        cluster = job_cluster(spec, options.nodes, options.fabric, self.job, options.hosts)
        if options.nodes is None and not (options.coming or options.hosts or isinstance(spec, Cluster)):
            require_counted_nodes(cluster, os.environ)
        return cluster

    def _runtime(self) -> Runtime:
        options = self.options
        if self.bundle:
            runtime, target = self.bundle.runtime, str(options.target or installed.AUTO).lower()
            if target not in (installed.AUTO, runtime.name) and not self.bundle.serves:
                raise InputError(f"The bundle is for {runtime.name}, not {target}. Leave out --target.")
        else:
            assert self.cluster is not None
            serves = options.force or not (options.trial and options.intercept) or options.record is not None
            runtime = installed.chosen_runtime(options.target, self.cluster, self.environ, serves)
        if runtime.refusal:
            raise InputError(runtime.refusal)
        return runtime

    def _check_machine(self) -> None:
        if self.cluster:
            self._warn(self.cluster.warnings)
            self._warn(machine_warnings(self.cluster, os.environ), from_any_rank=True)
            self._warn(scale_warnings(self.cluster, self.job))
            self._warn(filter(None, [self.runtime.unsupported(self.cluster.gpu.vendor)]))
        elif self.bundle:
            self._warn(size_warnings(self.bundle.listing.ranks, self.bundle.listing.nodes, self.job))
        self._warn(self.runtime.problems(self.environ) if is_first_rank() else ())
        distributed = sys.modules.get("torch.distributed")
        has_group = distributed and distributed.is_available() and distributed.is_initialized()
        if has_group and not (self.runtime.plans_itself or self.runtime.has_engine):
            self._warn(["A process group exists already, and may miss the plans. Call synth.init before it."])

    def _provision(self) -> Provision:
        if self.bundle:
            return self.bundle.provision()
        assert self.cluster is not None
        requests = self.runtime.requests(self.runtime.kinds or self.kinds, self.dtype, self.effort)
        return provide(Supply(self.cluster, workers=Workers(progress=self.options.progress)), requests)

    def _serving(self) -> tuple[Path | None, Serving | None]:
        """The folder of the cluster's file, and what to tell the job, which plans at first use."""
        options, cluster = self.options, self.cluster
        record = None if options.record is None else str(Path(options.record).absolute())
        if not (self.serves and cluster):
            return None, Serving("", targets=(), record=record) if record else None
        holds = (
            self.bundle and loading.cluster(self.bundle.folder / CLUSTER_FILE).digest() == cluster.digest()
        )
        if self.bundle and not holds:
            self._warn(["The job's ranks are not those of the bundle, so its plans are made and tried anew."])
        path = _cluster_file(cluster)
        is_own_target = self.bundle and str(options.target).lower() == self.runtime.name
        return path.parent, Serving(
            str(path),
            effort=self.effort,
            targets=installed.serving_targets(None if is_own_target else options.target, self.environ),
            collectives=tuple(self.kinds) if options.collectives else (),
            force=options.force,
            trial=options.trial,
            bundle=str(self.bundle.folder) if self.bundle and holds else None,
            record=record,
        )

    def _intercepts(self, is_wanted: bool) -> bool | str:
        """True if the job's calls reach us, False if that is unknown or unwanted, and else why not."""
        if self.options.command:
            cause = is_wanted and installed.interception_in(self.options.command, os.environ)
        elif not (is_wanted or "synth.torch.interception" in sys.modules):
            return False
        elif not importlib.util.find_spec("torch"):
            return "PyTorch is not installed. Install it, or choose another target."
        else:  # this layer lies below that one, which torch itself imports under `run`
            cause = importlib.import_module("synth.torch.interception").install(quietly=True) or is_wanted
        if isinstance(cause, str) and INTERCEPT in _exported:
            os.environ.pop(INTERCEPT, None)  # so that the job does not say it again
        return cause

    def _served(
        self, targets: Iterable[str], intercepts: bool | str, where: str, overruled: bool
    ) -> list[str]:
        options, plans = self.options, f"{' and '.join(targets)} plans"
        if isinstance(intercepts, str):
            return [f"{plans} will not run, since {intercepts}"]
        rule = "wins its trial" if options.trial else "is predicted or known to win"
        rule = "plans serve every call that they can" if options.force else f"a plan serves where it {rule}"
        if not options.intercept:
            return [f"{plans} ready for {where}", "only synth.torch's functions use them", rule]
        if overruled or not intercepts:
            return [
                f"{plans} ready for {where}",
                "a PyTorch program with synth beside it says at its exit what they served",
            ]
        return [f"{plans} in effect for {where}", rule]

    def _loaded(self, provision: Provision, where: str, overruled: bool) -> list[str]:
        runtime, count = self.runtime, len(provision.plans)
        what = runtime.reads or f"{count or 'no'} {runtime.name} plan{'s' * (count != 1)}"
        holds = (
            runtime.proof
            and not overruled
            and runtime.is_installed(self.environ)
            and (count or runtime.reads)
        )
        parts = [f"{what} {'in effect' if holds else f'ready in {provision.folder}'} {where}"]
        if not runtime.reads and not count:
            return [*parts, "the stock library runs at every size"]
        return [*parts, runtime.proof] if runtime.proof else parts

    def _warn(self, warnings: Iterable[str], from_any_rank: bool = False) -> None:
        for warning in warnings:
            self.warnings.append(warning)
            if from_any_rank or is_first_rank():
                self._unsaid.append(f"Warning: {warning}")

    def _say(self, *lines: str) -> None:
        print(*(f"{line}\n" for line in (*lines, *self._unsaid)), sep="", end="", file=sys.stderr, flush=True)
        self._unsaid.clear()


def _cluster_file(cluster: Cluster) -> Path:
    """In the cache, under the checksum of its text."""
    text, cache = format_description(cluster.description), users_cache()
    folder = (
        (cache if cache.is_writable() else spare_cache()).folder
        / "clusters"
        / hashlib.sha256(text.encode()).hexdigest()[:32]
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot make {folder}: {error.strerror}. Set SYNTH_CACHE_DIR to a writable folder."
        ) from error
    write_text(folder / CLUSTER_FILE, text)
    return folder / CLUSTER_FILE


def _export(wanted: Mapping[str, str]) -> list[str]:
    """Set the variables. Returns those that the user has set to something else, which stay."""
    for name, value in _exported.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _exported.clear()
    _exported.update({name: value for name, value in wanted.items() if name not in os.environ})
    os.environ.update(_exported)
    return [name for name, value in wanted.items() if os.environ[name] != value]
