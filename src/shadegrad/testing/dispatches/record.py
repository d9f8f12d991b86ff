"""The layout of the buffer in which a watched shader notes its accesses.

It is bound after the shader's own storage buffers. Each of those has two words at its start, and which
accesses they describe depends on the watch:

- "strays" watches stores. The words are the complement of the lowest index out of range, and the array's
  length plus one. Both stay 0 if no store strayed.
- "touches" watches loads and stores in range. The first word counts them. A bit for each element follows,
  in rows of one word for each buffer.
"""

from typing import Literal

Watch = Literal["strays", "touches"]
HEADER_WORDS = 2
