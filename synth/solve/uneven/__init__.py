"""The uneven all-to-all, planned anew for each matrix: prepare once for a cluster, then numpy alone."""

from synth.solve.uneven.exchange import Exchange, plan_exchange
from synth.solve.uneven.lanes import Lanes, prepare

__all__ = ["Exchange", "Lanes", "plan_exchange", "prepare"]
