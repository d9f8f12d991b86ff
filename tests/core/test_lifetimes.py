from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from shadegrad.core.lifetimes import Room, Span, assign_rooms

STEPS = st.integers(0, 11)


@given(st.lists(st.tuples(st.sampled_from([0, 4, 16, 20, 64, 200]), STEPS, STEPS), max_size=30))
def test_temporaries_that_live_together_lie_apart(lives):
    spans = {
        key: Span(size, (2 << max(ends)) - (1 << min(ends)), 1 << ends[0] | 1 << ends[1])
        for key, (size, *ends) in enumerate(lives)
    }
    home = Room(100, reserved=0b1111_0000)
    chosen = assign_rooms(spans, [home], alignment=16)
    for key, (room, offset) in chosen.items():
        assert offset % 16 == 0 and offset + spans[key].size <= room.size
        assert not (room is home and spans[key].alive & 0b1111_0000 and spans[key].size)
    for a, b in combinations(spans, 2):
        (room, at), (other_room, other_at) = chosen[a], chosen[b]
        if room is other_room and spans[a].alive & spans[b].alive:
            assert at + spans[a].size <= other_at or other_at + spans[b].size <= at
            assert not spans[a].used & spans[b].used
