"""The 64-bit hash by which ND4J identifies a custom op."""

import functools

_MASK = 2**64 - 1


@functools.cache
def _byte_table() -> list[int]:
    table, bits = [], 0x544B2FBACAAF1684
    for _ in range(256):
        for _ in range(31):
            bits ^= bits >> 7
            bits ^= bits << 11 & _MASK
            bits ^= bits >> 10
        table.append(bits)
    return table


def op_hash(name: str) -> int:
    """Signed, as Java reads it."""
    table, bits = _byte_table(), 0xBB40E64DA205B064
    for byte in name.encode("utf-16-le"):
        bits = (bits * 7664345821815920749 & _MASK) ^ table[byte]
    return bits - 2**64 if bits >> 63 else bits
