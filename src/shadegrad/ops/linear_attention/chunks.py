"""The gated delta rule in chunks of tokens, each of which takes the state S one step by a few matmuls.

Within a chunk, D[i, j] is the decay from token j to token i. `in` is each token's decay since the chunk's
start, and `out` its decay until the end. Q and K are scaled and normalised, and B is diag(beta).

    P = tril(D * Q K^T)      L = tril(D * K K^T, -1)      H = (I + L B)^-1 L

These need no state, so all chunks work them out at once, each into a table. A scan then passes the state on.
Z is what the state fails to predict of each value, and Y the gradient of each update B Z:

    Z  = (I - H B) (V - in K S)             Y  = (I - H^T B) (P^T dO + out K dS')
    O  = in Q S + P B Z                     dV = B Y
    S' = in[-1] S + (out K)^T B Z           dS = in[-1] dS' + (in Q)^T dO - (in K)^T dV
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from shadegrad.core.kernel import Constant, Kernel, Operand, Reduction, Tiling, read, update, write
from shadegrad.core.planner import Planner
from shadegrad.core.view import View
from shadegrad.ops.copy import add_copy
from shadegrad.ops.linear_attention.problem import Problem
from shadegrad.ops.linear_attention.sequences import BACKWARDS, along

CHUNK = 32
"""The most tokens whose squares fit 16 KiB of shared memory beside a slice of the state."""
PITCH = CHUNK + 1
"""Of a table's lines in shared memory, so that a column lies in different banks."""

# A table starts with a square that has P on and below its diagonal, and H^T above. These lines follow.
_FACTS = (
    "BETA",
    "Q_NORM",  # What a query is multiplied by, with the scale.
    "K_NORM",
    "DECAY_IN",
    "DECAY_OUT",
    "Q_IN",  # Q_NORM * DECAY_IN, and so on.
    "K_IN",
    "K_OUT",
    "FIRST",  # The rows of each row's example. Padding has none.
    "END",
    "COUNTS",  # The REAL rows, those CARRIED on from the arriving state, and where the TAIL example starts.
)
LINKS = CHUNK + len(_FACTS)
"""Where a second square starts, with D and L^T. Only the backward pass keeps it."""
_LAYOUT: dict[str, Constant] = {
    "CHUNK": CHUNK,
    "PITCH": PITCH,
    "LINKS": LINKS,
    "REAL": 0,
    "CARRIED": 1,
    "TAIL": 2,
}
_LAYOUT |= {name: line for line, name in enumerate(_FACTS, CHUNK)}

TABLES, KEYS, VALUES = "... chunks lines places", "... chunks rows dk", "... chunks rows dv"
_HELD_QUADS = 512
"""A scan's workgroup keeps 8 KiB of the state."""
_SCAN_STEPS = 320
"""Bounds the loop iterations of a scan's lane for one chunk."""


class Chunks:
    """Consecutive chunks of one length, for all sequences and heads."""

    def __init__(self, planner: Planner, problem: Problem, start: int, count: int, rows: int) -> None:
        self.planner, self.problem = planner, problem
        self.start, self.count, self.rows = start, count, rows
        self.tokens = slice(start, start + count * rows)
        self._heads = problem.v.shape[0] * problem.v.shape[2]
        self.constants = _LAYOUT | problem.constants(planner.limits)

    def _split(self, view: View) -> View:
        return along(view, 1, self.tokens).unflatten(1, self.count, self.rows)

    def _gathered(self, view: View) -> View:
        """[batch, chunks, rows, ...]. A tensor in several buffers is copied, as a seam may be in a chunk."""
        if not view.cut:
            return self._split(view)
        copy = self.planner.new(self._split(view).shape, view.dtype)
        add_copy(self.planner, along(view, 1, self.tokens), flat_tokens(copy))
        return copy

    def input(self, view: View) -> View:
        """These tokens of a tensor [batch, tokens, heads, ...], as kernels see them."""
        return self.problem.by_head(self._gathered(view), 3)

    @contextmanager
    def output(self, view: View) -> Iterator[View]:
        """The same for a tensor that the kernels of the `with` block store."""
        own = self.planner.new(self._split(view).shape, view.dtype) if view.cut else self._split(view)
        yield self.problem.by_head(own, 3)
        if view.cut:
            add_copy(self.planner, flat_tokens(own), along(view, 1, self.tokens))

    def scratch(self, *shape: int) -> View:
        """New storage of this shape for each value head and chunk."""
        batch, heads = self.problem.state_shape[:2]
        return self.problem.by_head(self.planner.new((batch, self.count, heads, *shape)), 2)

    @cached_property
    def queries(self) -> View:
        return self.input(self.problem.q)

    @cached_property
    def keys(self) -> View:
        return self.input(self.problem.k)

    @cached_property
    def values(self) -> View:
        return self.input(self.problem.v)

    def flops(self, per_token: int) -> int:
        return self._heads * self.count * CHUNK * per_token

    def add_tables(self, backward: bool) -> View:
        problem, sequences = self.problem, self.problem.sequences
        tables = self.scratch(LINKS + CHUNK * backward, CHUNK)
        operands = {
            "q": read(self.queries, KEYS, vector=True),
            "k": read(self.keys, KEYS, vector=True),
            "g": read(self.input(problem.g), "... chunks rows"),
            "beta": read(self.input(problem.beta), "... chunks rows"),
            "tables": write(tables, TABLES),
        }
        if sequences.bounds:
            operands["bounds"] = read(
                self._gathered(sequences.bounds).insert(1).insert(1), "... chunks rows ends"
            )
        else:
            operands |= sequences.operands(2)
        shared = {
            "table": ("f32", (LINKS + CHUNK) * PITCH),
            "slab": ("vec4<f32>", 8 * PITCH),
            "log_decays": ("f32", CHUNK),
        }
        self.planner.add(
            Kernel(
                "linear_attention/tables.wgsl.j2",
                Tiling(4 * CHUNK, {"chunks": 1}, shared),
                operands,
                constants=self.constants,
                params=problem.params | {"start": self.start},
                positions=("chunks",),
                flops=self.flops(4 * CHUNK * problem.dk + CHUNK**2),
            )
        )
        return tables

    def add_scan(
        self,
        tables: View,
        source: View,
        state: View,
        has_state: bool,
        *,
        result: View | None = None,
        trace: View | None = None,
        backwards: bool = False,
    ) -> None:
        """Passes `state` through the chunks. Unless `has_state`, it starts from zeros, whatever it holds."""
        problem = self.problem
        operands = {
            "k": read(self.keys, KEYS, vector=True),
            "source": read(source, VALUES, vector=True),
            "tables": read(tables, TABLES, vector=True),
        }
        if result:
            operands["q"] = read(self.queries, KEYS, vector=True)
            operands["result"] = update(result, VALUES, vector=True)
        if trace:
            operands["trace"] = update(trace, "... chunks traced dv", vector=True)
        if backwards:
            operands = {name: _reversed(each) for name, each in operands.items()}
        operands["state"] = update(problem.by_head(state, 1), "... dk dv", vector=True)
        quads = 4 if 4 * problem.dk <= _HELD_QUADS else 2
        shared = {
            "held": ("vec4<f32>", _HELD_QUADS),
            "table": ("f32", LINKS * PITCH),
            "exchange": ("vec4<f32>", CHUNK * quads),
        }
        flops = self.flops((6 if result else 4) * problem.dk * problem.dv + 2 * CHUNK * problem.dv)
        # For the work budget the chunks are cut first, as a launch with fewer heads would leave cores idle.
        longest = max(8, self.planner.limits.work * self.count // (2 * flops))
        self.planner.add(
            Kernel(
                "linear_attention/scan.wgsl.j2",
                Tiling(CHUNK * quads, {"dv": 4 * quads}, shared),
                operands,
                Reduction("chunks", lambda chunks: _SCAN_STEPS * chunks + 20, longest=longest),
                constants=self.constants | {"QUADS": quads, "backwards": backwards},
                params={"has_state": int(has_state)},
                flops=flops,
            )
        )


def _reversed(operand: Operand) -> Operand:
    return operand._replace(view=along(operand.view, 3, BACKWARDS))


def flat_tokens(view: View) -> View:
    """New storage [batch, chunks, rows, ...] as [batch, tokens, ...]."""
    flat = view.reshape((view.shape[0], view.shape[1] * view.shape[2], *view.shape[3:]))
    assert flat is not None
    return flat


def in_chunks(planner: Planner, problem: Problem, start: int, end: int) -> list[Chunks]:
    """The whole chunks of these tokens, and a short one for the rest, so that nothing is padded."""
    count, rest = divmod(end - start, CHUNK)
    whole = [Chunks(planner, problem, start, count, CHUNK)] if count else []
    return whole + ([Chunks(planner, problem, end - rest, 1, rest)] if rest else [])
