import random

import numpy as np


def zipf_tokens(ranks, exponent, tokens, *, shared=True, seed=0):
    """Each rank's tokens go to ranks by Zipf's law: in one order of popularity, or each in its own."""
    generator = np.random.default_rng(seed)
    weights = generator.permutation(np.arange(1, ranks + 1.0) ** -exponent)
    weights /= weights.sum()
    rows = (weights if shared else generator.permutation(weights) for _ in range(ranks))
    return np.array([generator.multinomial(tokens, row) for row in rows])


def mutations(content, count):
    """Copies of a file's content with a few stretches cut, repeated or replaced."""
    generator = random.Random(0)
    splinters = [b"", b"0", b"7", b"-1", b"1e999", b"9" * 25, b"nan", b"null", b"\0", b"\xff", b"\xc2\xb2"]
    splinters += [bytes([mark]) for mark in b'[]{},;.="\n\t #']
    for _ in range(count):
        damaged = content
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(damaged) + 1)
            stop = start + generator.choice([0, 1, 1, 3, 12])
            damaged = (
                damaged[:start] + generator.choice([*splinters, damaged[start:stop] * 2]) + damaged[stop:]
            )
        yield damaged
