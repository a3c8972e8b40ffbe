"""Drives a tuner plugin through ctypes, as each version of NCCL does."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint64, c_ulong, c_void_p

VERSIONS = (2, 3, 4, 5, 6)
COLLECTIVES = ("broadcast", "reduce", "allgather", "reducescatter", "allreduce")
ALGORITHMS = ("tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat")
PROTOCOLS = ("ll", "ll128", "simple")
PAIRS = [(algorithm, protocol) for algorithm in ALGORITHMS for protocol in PROTOCOLS]
COSTS = {pair: 50.0 + at for at, pair in enumerate(PAIRS)}
WARN = 2

_LOGGER = CFUNCTYPE(None, c_int, c_ulong, c_char_p, c_int, c_char_p)
_CALL = c_int, c_void_p, c_int, c_size_t  # the result; the context, the collective and its bytes
_OUT = POINTER(c_int)


def _interface(version):
    init = CFUNCTYPE(c_int, c_size_t, c_size_t, _LOGGER, POINTER(c_void_p))
    if version >= 5:
        init = CFUNCTYPE(c_int, POINTER(c_void_p), c_uint64, c_size_t, c_size_t, _LOGGER, c_void_p, c_void_p)
    choose = CFUNCTYPE(*_CALL, c_int, c_void_p, c_int, c_int, *[c_int] * (version >= 4), _OUT)
    if version == 2:
        choose = CFUNCTYPE(*_CALL, c_int, c_int, c_int, _OUT, _OUT, _OUT)
    fields = [("name", c_char_p), ("init", init), ("choose", choose), ("destroy", CFUNCTYPE(c_int, c_void_p))]
    fields += [("chunk_size", c_void_p)] * (version == 6)
    return type("Tuner", (ctypes.Structure,), {"_fields_": fields})


_INTERFACES = {version: _interface(version) for version in VERSIONS}


class Communicator:
    def __init__(self, library, version, ranks, nodes):
        self.version, self.context, self.log = version, c_void_p(0xDEAD), []
        self.plugin = _INTERFACES[version].in_dll(ctypes.CDLL(str(library)), f"ncclTunerPlugin_v{version}")
        self.logger = _LOGGER(
            lambda level, _flags, _file, _line, text: self.log.append((level, text.decode()))
        )
        if version < 5:
            assert self.plugin.init(ranks, nodes, self.logger, byref(self.context)) == 0
        else:
            domains, constants = (c_int * 3)(nodes, 8, 8), ctypes.create_string_buffer(b"\1" * 1152)
            assert (
                self.plugin.init(byref(self.context), 7, ranks, nodes, self.logger, domains, constants) == 0
            )
            assert constants.value == b"\1" * 1152

    def __enter__(self):
        return self

    def __exit__(self, *_):
        assert self.plugin.destroy(self.context) == 0

    def choice(self, collective, size, costs=COSTS, grouped=1, registered=0):
        """The pair that the plugin makes NCCL run; None if it touched nothing. Sets `channels`."""
        call, channels = (self.context, COLLECTIVES.index(collective), size), c_int(0)
        if self.version == 2:
            algorithm, protocol = c_int(-1), c_int(-1)
            nvls = ("nvls", "simple") in costs or ("nvls_tree", "simple") in costs
            assert self.plugin.choose(*call, 0, nvls, grouped, algorithm, protocol, channels) == 0
            untouched = algorithm.value == protocol.value == -1
            chosen = None if untouched else (ALGORITHMS[algorithm.value], PROTOCOLS[protocol.value])
        else:
            algorithms = 6 if self.version == 3 else 7  # NCCL 2.22 had no PAT
            before = [costs.get(pair, -1.0) for pair in PAIRS]
            table, more = (c_float * len(before))(*before), [registered] * (self.version >= 4)
            assert self.plugin.choose(*call, grouped, table, algorithms, 3, *more, channels) == 0
            cheapest = min((cost, at) for at, cost in enumerate(table) if cost >= 0)[1]
            chosen = None if list(table) == before else PAIRS[cheapest]
        self.channels = channels.value
        assert chosen or not self.channels
        return chosen
