"""Replays transfers in SimGrid: `python3 _replay.py PLATFORM < JOBS`, with the Python that has `simgrid`.

JOBS is JSON: for each job, its `slices`, and its `transfers` as [source, destination, bytes, [earlier ones]].
A slice leaves once the same slice of those earlier transfers has arrived, and its own slice before it. A job
starts over until every job has ended ROUNDS times. Prints each job's mean time, in microseconds.
"""

import json
import sys

import simgrid

ROUNDS = 4


def run_once(hosts, transfers, slices):
    later = [[] for _ in transfers]
    for number, (*_, earlier) in enumerate(transfers):
        for each in earlier:
            later[each].append(number)
    arrived, is_busy, comms, numbers = [0] * len(transfers), [False] * len(transfers), [], []

    def start_if_ready(number):
        src, dst, size_bytes, earlier = transfers[number]
        if not is_busy[number] and arrived[number] < min([slices, *(arrived[each] for each in earlier)]):
            is_busy[number] = True
            comms.append(simgrid.Comm.sendto_async(hosts[src], hosts[dst], round(size_bytes / slices)))
            numbers.append(number)

    for number in range(len(transfers)):
        start_if_ready(number)
    while comms:
        simgrid.Comm.wait_any(comms)
        ended = [number for number, comm in zip(numbers, comms, strict=True) if not comm.remaining]
        for number in ended:
            comms.pop(place := numbers.index(number)).wait()
            del numbers[place]
            arrived[number], is_busy[number] = arrived[number] + 1, False
        for number in ended:
            for each in (number, *later[number]):
                start_if_ready(each)


def main():
    engine = simgrid.Engine(["replay", "--log=root.thresh:error"])
    engine.load_platform(sys.argv[1])
    hosts, jobs = {host.name: host for host in engine.all_hosts}, json.load(sys.stdin)
    rounds, ends = (ROUNDS if len(jobs) > 1 else 1), [[] for _ in jobs]

    def run(job, own_ends):
        while min(map(len, ends)) < rounds:
            run_once(hosts, job["transfers"], job["slices"])
            own_ends.append(simgrid.Engine.clock)

    for job, own_ends in zip(jobs, ends, strict=True):
        simgrid.Actor.create("job", engine.all_hosts[0], run, job, own_ends)
    engine.run()
    last = max(own[rounds - 1] for own in ends)
    together = [[end for end in own if end <= last] for own in ends]
    print(json.dumps([1e6 * own[-1] / len(own) for own in together]))


if __name__ == "__main__":
    main()
