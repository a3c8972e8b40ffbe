"""`bench`: the trial of every size, ahead of the job."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from synth.errors import InputError
from synth.files import StrPath
from synth.kinds import Kind
from synth.launch.installed import serving_targets
from synth.launch.scale import Hosts, job_cluster
from synth.table import MIN_BYTES, parse_effort, tuned_kinds
from synth.topology.launchers import job_from_environment, local_rank
from synth.topology.model import Cluster
from synth.torch.contest import Contest
from synth.torch.nomination import Nominator
from synth.torch.record import STOCK
from synth.torch.reduction import Reduction
from synth.torch.session import Session, session_of
from synth.torch.settings import Settings
from synth.torch.signature import Signature
from synth.tuning.choices import Choice
from synth.tuning.chosen import require_replaceable, write_bundle
from synth.units import format_size, parse_dtype, parse_size

_MAX_BYTES = {"cuda": 1 << 30, "cpu": 64 << 20}


@dataclass(frozen=True)
class Measurement:
    """One plan at one size; or torch's own collective, where there is no plan."""

    collective: str
    size_bytes: int
    algorithm: str
    target: str | None
    measured_us: float | None  # None if its data was wrong
    baseline_measured_us: float | None  # None if the stock library cannot run
    time_us: float | None  # predicted
    correct: bool
    chosen: bool  # it will serve this size


def bench(
    cluster: Cluster | StrPath = "auto",
    collectives: str | Iterable[str] = (),
    *,
    nodes: int | None = None,
    fabric: str | None = None,
    hosts: Hosts = None,
    target: str | None = None,
    dtype: object = "float32",
    effort: str = "normal",
    min_size: int | str = MIN_BYTES,
    max_size: int | str | None = None,
    output: StrPath | None = None,
    on_row: Callable[[Measurement], object] = lambda _row: None,
) -> list[Measurement]:
    """Check and time each target's best plan and torch's own collective, at each power of two.

    Call it alike on every rank. It starts a process group unless there is one. Later jobs on these hosts
    use the results, and so does any job that runs the bundle that rank 0 writes to `output`.
    """
    kinds, element = tuned_kinds(collectives), getattr(torch, parse_dtype(dtype), None)
    if element is None or not Reduction.has_native(element):
        raise InputError(f"Not every backend can sum {dtype}. Choose a type such as float32 or bfloat16.")
    model = job_cluster(cluster, nodes, fabric, job_from_environment(os.environ), hosts)
    settings = Settings(model, effort=parse_effort(effort), targets=serving_targets(target, os.environ))
    rows, choices = [], []
    with _session() as session:
        peers = session.peers
        sizes = _sizes(parse_size(min_size), parse_size(max_size or _MAX_BYTES[peers.device.type]))
        with peers.conference.agreeing() as claim:
            claim.text = f"bench of {', '.join(kinds)} at {sizes} in {element} ({settings.summary})"
            if output is not None and peers.rank == 0:
                require_replaceable(output)
        for kind in kinds:
            for size_bytes in _call_sizes(kind, sizes, peers.ranks, element.itemsize):
                choice, some = _measure(session, Signature(kind, size_bytes, element), settings)
                choices += [choice] if choice else []
                rows += some
                for row in some:
                    on_row(row)
        with peers.conference.agreeing():
            if output is not None and peers.rank == 0:
                write_bundle(output, model, choices, peers.software, settings.effort)
    return rows


def _measure(
    session: Session, signature: Signature, settings: Settings
) -> tuple[Choice | None, list[Measurement]]:
    """Nothing if memory is short."""
    contest = Contest(session, signature, settings, Nominator.nominate_all)
    decision, plans = contest.decide(), contest.plans
    session.worker.release()
    if (timings := decision.timings) is None:
        return None, []
    call, stock_us = (str(signature.kind), signature.size_bytes), timings.stock_us
    rows = [
        Measurement(
            *call,
            plan.algorithm,
            plan.target,
            own_us,
            stock_us,
            plan.time_us,
            own_us is not None,
            plan is decision.plan,
        )
        for plan, own_us in zip(plans, timings.plans_us, strict=True)
    ]
    measured_us = next((row.measured_us for row in rows if row.chosen), None)
    everyone = (f"0-{session.peers.ranks - 1}",)
    choice = Choice(signature.kind, everyone, signature.size_bytes, decision.plan, 0, measured_us, stock_us)
    return choice, rows or [Measurement(*call, STOCK, None, stock_us, stock_us, None, True, True)]


def _sizes(low: int, high: int) -> list[int]:
    if low > high:
        raise InputError(
            f"{format_size(low)} is above {format_size(high)}. Lower --min-size, or raise --max-size."
        )
    return [low << doublings for doublings in range((high // low).bit_length())]


def _call_sizes(kind: Kind, sizes: list[int], ranks: int, element_bytes: int) -> list[int]:
    unit = 16 * ranks if kind.shared_out else element_bytes
    return [size - size % unit for size in sizes if size >= unit]


@contextmanager
def _session() -> Iterator[Session]:
    if is_ours := not dist.is_initialized():
        job = job_from_environment(os.environ)
        if not (job and job.world_size and job.rank is not None and os.environ.get("MASTER_ADDR")):
            raise InputError(
                "bench runs on every rank of a job. Start it so: torchrun ... -m synth bench CLUSTER"
            )
        if torch.cuda.is_available():
            torch.cuda.set_device((local_rank(os.environ) or 0) % torch.cuda.device_count())
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, world_size=job.world_size, rank=job.rank)
    try:
        if dist.get_world_size() == 1:
            raise InputError("A job of one rank has no collectives. Start bench on two or more.")
        is_on_gpus = "nccl" in dist.get_backend_config()
        device = torch.device("cuda", torch.cuda.current_device()) if is_on_gpus else torch.device("cpu")
        assert dist.group.WORLD is not None
        yield session_of(dist.group.WORLD, device)
    finally:
        if is_ours:
            dist.destroy_process_group()
