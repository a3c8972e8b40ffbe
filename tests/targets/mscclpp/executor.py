"""A model of MSCCL++'s executor, byte offset by byte offset, which shares no code with the verifier.

Blocks and proxies run at random speeds. Between two nops a block's moves run in any order, since only one
thread waits. Memory is a dictionary from a byte offset to the number that stands for one grain of bytes.
"""

import random
from collections import Counter, defaultdict, deque

REUSED = 1 << 26
NOTIFYING = {"signal", "rlxsignal", "wait", "rlxwait", "sem_release", "sem_acquire", "flush"}


class WrongError(Exception):
    """A wrong result, a hang, or an access that would crash."""


def slot_bytes(plan, gpu):
    return -(-(REUSED >> plan["use_double_scratch_buffer"]) // (16 * max(gpu["scratch_chunks"], 1))) * 16


def offset_of(plan, gpu, chunk_bytes, buffer, index):
    wraps = buffer == "s" and plan["reuse_resources"] and slot_bytes(plan, gpu) < chunk_bytes
    return index * (slot_bytes(plan, gpu) if wraps else chunk_bytes)


class Machine:
    """The ranks, and what lasts from call to call. `grain` must divide every chunk and window."""

    def __init__(self, plan, grain=16):
        self.plan, self.grain, self.ranks = plan, grain, len(plan["gpus"])
        self.memory = defaultdict(dict)  # by rank and buffer
        self.counts, self.proxies = Counter(), defaultdict(deque)

    def blocks(self, rank, chunk_bytes, flag):
        """One call of one rank. Each generator yields whether it has made progress."""
        gpu = self.plan["gpus"][rank]
        return [_Block(self, rank, gpu, block, chunk_bytes, flag).run() for block in gpu["threadblocks"]]

    def place(self, rank, buffer, chunk_bytes):
        """The dictionary that holds a buffer, and where in it that starts."""
        gpu = self.plan["gpus"][rank]
        if buffer == "s" or not self.plan["inplace"]:
            return self.memory[rank, buffer], 0
        own, most = (
            gpu["input_chunks" if buffer == "i" else "output_chunks"],
            max(gpu["input_chunks"], gpu["output_chunks"]),
        )
        return self.memory[rank, "user"], rank * own * chunk_bytes * (own < most)

    def proxy(self, key):
        while True:
            if ready := bool(self.proxies[key]):
                self.proxies[key][0]()
                self.proxies[key].popleft()
            yield ready


class _Block:
    def __init__(self, machine, rank, gpu, block, chunk_bytes, flag):
        self.machine, self.plan, self.rank, self.gpu, self.block = machine, machine.plan, rank, gpu, block
        self.chunk_bytes, self.flag = chunk_bytes, flag
        self.half = (1 << 40) * (self.plan["use_double_scratch_buffer"] and flag % 2)

    def run(self):
        segment = []
        for op in self.block["ops"]:
            steps = [(op, 0, self.chunk_bytes << 30)]
            if op["name"] == "pipeline":
                unit = op["iter_context"]["unit_size"]
                steps = [(each, at, unit) for at in range(0, self.chunk_bytes, unit) for each in op["ops"]]
            for step in steps:
                if step[0]["name"] == "nop":
                    yield from self._segment(segment)
                    segment = []
                else:
                    segment.append(step)
        yield from self._segment(segment)

    def _segment(self, steps):
        def one_thread():
            for step in steps:
                if step[0]["name"] in NOTIFYING or step[0].get("channel_type") == "port":
                    yield from self._request(*step)

        moves = [
            step
            for step in steps
            if step[0]["name"] not in NOTIFYING and step[0].get("channel_type") != "port"
        ]
        threads = [one_thread(), *(self._move(*step) for step in moves)]
        while threads:
            self.machine.draw.shuffle(threads)
            for thread in threads:
                if (progress := next(thread, None)) is None:
                    threads.remove(thread)
                if progress is not False:
                    yield True
                    break
            else:
                yield False

    def _listed(self, key, kind_key, kind, ids):
        return next(each[ids] for each in self.block[key] if each[kind_key] == kind)

    def _line(self, op, position):
        kind = op["channel_type"]
        peers = [
            peer
            for each in self.gpu["channels"]
            if each["channel_type"] == kind
            for peer in each["connected_to"]
        ]
        number = self._listed("channels", "channel_type", kind, "channel_ids")[position]
        return kind, self.rank, peers[number], peers[:number].count(peers[number])

    def _request(self, op, at, unit):
        machine, name = self.machine, op["name"]
        if name.startswith("sem"):
            lines = [("semaphore", self.rank, self.rank, number) for number in op["semaphore_ids"]]
        else:
            lines = [self._line(op, position) for position in op["channel_ids"]]
        for k, line in enumerate(lines):
            if name in ("put", "pws", "rppkt"):
                packed = name == "rppkt"
                source = self._cells(op, op["src_buff"][0 if packed else k], at, unit, packed)
                while packed and not self._has_flags(source):
                    yield False
                target = self._cells(op, op["dst_buff"][k], at, unit, packed)
                pairs = list(zip(source, target, strict=True))
                machine.proxies[line].append(
                    lambda pairs=pairs: [b[0].update({b[1]: a[0].get(a[1])}) for (a,), (b,) in pairs]
                )
            if name in ("signal", "rlxsignal", "sem_release", "pws"):
                if line[0] == "port":
                    machine.proxies[line].append(lambda line=line: machine.counts.update([line]))
                else:
                    machine.counts[line] += 1
            while name == "flush" and k < len(op["dst_buff"]) and machine.proxies[line]:
                yield False
            if name in ("wait", "rlxwait", "sem_acquire"):
                back = line[0], line[2], line[1], line[3]
                while not machine.counts[back]:
                    yield False
                machine.counts[back] -= 1
            yield True

    def _cells(self, op, chunks, at, unit, packed=False, wraps=None):
        """For each grain: its places, which are several on the switch."""
        gpu = self.gpu
        if "switch_channel_id" in chunks:
            number = self._listed("channels", "channel_type", "switch", "channel_ids")[
                chunks["switch_channel_id"]
            ]
            channel = [each for each in gpu["channels"] if each["channel_type"] == "switch"][number]
            ranks, buffer = channel["rank_groups"][0]["ranks"], channel["buffer_type"]
        elif "buffer_id" in chunks:
            ids = self._listed(
                "remote_buffer_refs", "access_channel_type", op["channel_type"], "remote_buffer_ids"
            )
            remote = gpu["remote_buffers"][ids[chunks["buffer_id"]]]
            ranks, buffer = [remote["rank"]], remote["type"]
        else:
            ranks, buffer = [self.rank], chunks["type"]
        if (
            chunks["index"] + chunks["size"]
            > gpu[{"i": "input_chunks", "o": "output_chunks", "s": "scratch_chunks"}[buffer]]
        ):
            raise WrongError("out of bounds")
        wraps = self.plan["reuse_resources"] and (buffer == "s" if wraps is None else wraps)
        start = offset_of(self.plan, gpu, self.chunk_bytes, buffer, chunks["index"])
        start += at % slot_bytes(self.plan, gpu) if wraps else at
        half = self.half * (buffer == "s" and (packed or "type" in chunks))
        places = [self.machine.place(rank, buffer, self.chunk_bytes) for rank in ranks]
        return [
            [(memory, first + half + (start + byte << packed)) for memory, first in places]
            for byte in range(0, min(chunks["size"] * self.chunk_bytes - at, unit), self.machine.grain)
        ]

    def _has_flags(self, cells):
        values = [memory.get(key) for ((memory, key),) in cells]
        return all(isinstance(value, tuple) and value[1] == self.flag for value in values)

    def _move(self, op, at, unit):
        name, sources, targets = op["name"], op["src_buff"], op["dst_buff"]
        groups = (
            [([a], [b]) for a, b in zip(sources, targets, strict=True)]
            if name in ("put", "ppkt")
            else [(sources, targets)]
        )
        for sources, targets in groups:
            read = []
            for k, each in enumerate(sources[:1] if name == "rppkt" else sources):
                packed = name in ("upkt", "rppkt") or (k > 0 and name.endswith("pkt"))
                like = targets[k] if k < len(targets) else {}  # the executor looks at the wrong list
                wraps = (
                    like.get("type") == "s" or like.get("buffer_id") == 2
                    if k and name in ("re", "res")
                    else None
                )
                read.append((self._cells(op, each, at, unit, packed, wraps), packed))
            while not all(self._has_flags(cells) for cells, packed in read if packed):
                yield False
            values = [
                sum(_number(memory.get(key)) for cells in grain for memory, key in cells)
                for grain in zip(*(cells for cells, _ in read), strict=True)
            ]
            for k, each in enumerate(targets[:1] if name in ("re", "rre", "repkt") else targets):
                packed = name in ("ppkt", "rppkt", "cpkt") or (k > 0 and name.endswith("pkt"))
                for value, cells in zip(values, self._cells(op, each, at, unit, packed), strict=True):
                    for memory, key in cells:
                        memory[key] = (value, self.flag) if packed else value
            yield True


def _number(value):
    return value[0] if isinstance(value, tuple) else value or 0


def run_calls(plan, chunk_sizes, seed, grain=16):
    """Calls of these chunk lengths, back to back. Raises `WrongError`."""
    machine, draw, ranks = Machine(plan, grain), random.Random(seed), len(plan["gpus"])
    machine.draw, gpu = draw, plan["gpus"][0]
    inputs = [
        [[draw.getrandbits(40) for _ in range(gpu["input_chunks"] * size // grain)] for _ in range(ranks)]
        for size in chunk_sizes
    ]
    active, calls, speeds = {}, [0] * ranks, defaultdict(lambda: 30 ** draw.uniform(-1, 1))

    def begin(rank):
        size = chunk_sizes[calls[rank]]
        memory, first = machine.place(rank, "i", size)
        machine.place(rank, "o", size)[0].clear()
        memory.update({first + grain * k: value for k, value in enumerate(inputs[calls[rank]][rank])})
        active.update(
            {(rank, k): block for k, block in enumerate(machine.blocks(rank, size, calls[rank] + 1))}
        )

    def end(rank):
        memory, first = machine.place(rank, "o", chunk_sizes[calls[rank]])
        expected = _expected(plan["collective"], inputs[calls[rank]], rank)
        if [memory.get(first + grain * k) for k in range(len(expected))] != expected:
            raise WrongError(f"call {calls[rank]} of rank {rank}")
        calls[rank] += 1

    for rank in range(ranks):
        begin(rank)
    while active:
        runners = {
            **active,
            **{line: machine.proxy(line) for line, queue in machine.proxies.items() if queue},
        }
        for key in sorted(runners, key=lambda key: draw.expovariate(speeds[key] * speeds[key[0]])):
            try:
                progress = next(runners[key], None)
            except (LookupError, ValueError, RuntimeError) as error:
                raise WrongError(repr(error)) from error
            if progress is None:
                del active[key]
                if all(rank != key[0] for rank, _ in active):
                    end(key[0])
                    if calls[key[0]] < len(chunk_sizes):
                        begin(key[0])
            if progress is not False:
                break
        else:
            raise WrongError("it hangs")


def _expected(collective, inputs, rank):
    share = slice(rank * len(inputs[0]) // len(inputs), (rank + 1) * len(inputs[0]) // len(inputs))
    if collective in ("allreduce", "reducescatter"):
        sums = [sum(column) for column in zip(*inputs, strict=True)]
        return sums if collective == "allreduce" else sums[share]
    return [value for each in inputs for value in (each if collective == "allgather" else each[share])]
