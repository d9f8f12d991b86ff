from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from shadegrad.core.arenas import Arena, Lifetime, place

STEPS = st.integers(0, 11)


@given(st.lists(st.tuples(st.sampled_from([0, 4, 16, 20, 64, 200]), STEPS, STEPS), max_size=30))
def test_temporaries_that_live_together_lie_apart(lives):
    lifetimes = {
        key: Lifetime(size, range(min(ends), max(ends) + 1), set(ends))
        for key, (size, *ends) in enumerate(lives)
    }
    home = Arena(100, reserved=range(4, 8))
    chosen = place(lifetimes, [home], alignment=16)
    for key, (arena, offset) in chosen.items():
        assert offset % 16 == 0 and offset + lifetimes[key].size <= arena.size
        assert not (arena is home and {*lifetimes[key].alive} & {4, 5, 6, 7} and lifetimes[key].size)
    for a, b in combinations(lifetimes, 2):
        (arena, at), (other_arena, other_at) = chosen[a], chosen[b]
        if arena is other_arena and {*lifetimes[a].alive} & {*lifetimes[b].alive}:
            assert at + lifetimes[a].size <= other_at or other_at + lifetimes[b].size <= at
            assert not lifetimes[a].used & lifetimes[b].used
