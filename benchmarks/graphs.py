"""Seeded random clusters."""

import itertools
import random


def random_graph(folder, seed):
    """5 to 16 GPUs on a ring with random chords, at mixed rates. Every other graph also has a switch."""
    draw = random.Random(seed)
    gpus = draw.randint(5, 16)
    pairs = {tuple(sorted((gpu, (gpu + 1) % gpus))) for gpu in range(gpus)}
    pairs |= set(draw.sample(list(itertools.combinations(range(gpus), 2)), draw.randint(2, 2 * gpus)))
    links = [(f"gpu{a}", f"gpu{b}", draw.choice([12.5, 25, 50, 100])) for a, b in sorted(pairs)]
    if seed % 2:
        links += [
            (f"gpu{gpu}", "leaf", draw.choice([12.5, 25])) for gpu in draw.sample(range(gpus), gpus // 2)
        ]
    rows = "".join(f'  {{ between = ["{a}", "{b}"], bandwidth = "{gbs} GB/s" }},\n' for a, b, gbs in links)
    switches = 'switches = ["leaf"]\n' * (seed % 2)
    path = folder / f"random{seed}.toml"
    path.write_text(f'format = 1\ngpu = "a100"\ngpus = {gpus}\n{switches}links = [\n{rows}]\n')
    return path
