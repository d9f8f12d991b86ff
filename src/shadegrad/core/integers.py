"""Rounding of sizes and counts."""


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return (count + size - 1) // size * size


def ceil_pow2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def floor_pow2(count: int) -> int:
    return 1 << max(count, 1).bit_length() - 1
