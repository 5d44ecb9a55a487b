"""Seeded damage to a file's bytes."""

import random

_EXTREMES = [
    b"\x00",
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff\xff\xff\x7f",
    b"\xff" * 9 + b"\x01",
]


def mutations(data, count, seed):
    """Yields `count` damaged copies of `data`. Most keep their length, and so often still parse."""
    rng = random.Random(seed)
    for _ in range(count):
        damaged = bytearray(data)
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            if damaged:
                _damage(damaged, rng)
        yield bytes(damaged)


def _damage(data, rng):
    at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.randint(1, 16)
    match rng.choice(["flip", "flip", "nudge", "byte", "extreme", "copy", "cut", "drop", "insert"]):
        case "flip":
            data[at] ^= 1 << rng.randrange(8)
        case "nudge":
            data[at] = (data[at] + rng.choice([-1, 1])) % 256
        case "byte":
            data[at] = rng.randrange(256)
        case "extreme":
            extreme = rng.choice(_EXTREMES)
            data[at : at + len(extreme)] = extreme
        case "copy":
            data[at : at + length] = data[other : other + length]
        case "cut":
            del data[at:]
        case "drop":
            del data[at : at + length]
        case "insert":
            data[at:at] = rng.randbytes(length)
