"""`SYNTH_TORCH`: what a launch tells the processes that serve a job's calls."""

from __future__ import annotations

import os

import msgspec

from synth.errors import InputError
from synth.topology.launchers import job_from_environment

CLUSTER_FILE = "cluster.toml"
VARIABLE = "SYNTH_TORCH"
INTERCEPT = "SYNTH_INTERCEPT"
"""Unless this is set too, only `synth.torch`'s own functions are served."""


class Serving(msgspec.Struct, frozen=True, omit_defaults=True):
    spec: str  # the cluster; empty if calls are only recorded
    nodes: int | None = None
    fabric: str | None = None
    effort: str = "normal"
    targets: tuple[str, ...] = ("torch",)  # whose plans may serve; none, if calls are only recorded
    collectives: tuple[str, ...] = ()  # those that may be intercepted; by default all
    force: bool = False
    trial: bool = True
    bundle: str | None = None  # a folder whose choices hold for this cluster
    record: str | None = None

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def decode(text: str) -> Serving:
        try:
            return msgspec.json.decode(text.encode(errors="replace"), type=Serving)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"Cannot read {VARIABLE}: {error}. Let synth.init or synth run set it."
            ) from error


def is_disabled() -> bool:
    return os.environ.get("SYNTH_DISABLE", "").strip().lower() not in ("", "0", "false", "no")


def is_first_rank() -> bool:
    try:
        job = job_from_environment(os.environ)
    except InputError:  # SYNTH_DISABLE must work whatever else is set
        return True
    return not (job and job.rank)
