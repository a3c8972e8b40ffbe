"""The protocols of NCCL and of the libraries made from it. Free of numpy, for quick lookups."""

from __future__ import annotations

from enum import StrEnum

from synth.errors import unknown_name


class Protocol(StrEnum):
    """How a connection frames its data."""

    LL = "LL"
    LL128 = "LL128"
    SIMPLE = "Simple"

    @staticmethod
    def parse(name: str) -> Protocol:
        protocols = {protocol.lower(): protocol for protocol in Protocol}
        if str(name).lower() not in protocols:
            raise unknown_name("protocol", str(name), protocols)
        return protocols[name.lower()]


FIFO_DEPTH = {Protocol.SIMPLE: 2, Protocol.LL: 8, Protocol.LL128: 8}
"""The transfers that a sender can leave unreceived on one connection."""

BUFFER_BYTES = 4 << 20
"""The default of NCCL_BUFFSIZE: what one connection holds under Simple."""


def stock_library(vendor: str) -> str:
    """The name of this GPU vendor's library."""
    return "RCCL" if vendor == "amd" else "NCCL"


def transfer_bytes(vendor: str, buffer_bytes: float = BUFFER_BYTES) -> dict[Protocol, int]:
    """The data in one full transfer of this GPU vendor's library."""
    ll_bytes, ll128_bytes = (16 << 10, 50_176) if vendor == "amd" else (32 << 10, 576_000)
    simple_bytes = max(int(buffer_bytes) // FIFO_DEPTH[Protocol.SIMPLE], 1)
    return {Protocol.SIMPLE: simple_bytes, Protocol.LL: ll_bytes, Protocol.LL128: ll128_bytes}
