"""The torch target needs nothing but what all served targets do."""

from synth.targets.served import Served


class TorchRuntime(Served):
    reads = "synth.torch's tuned schedules"
