"""Refuses a barrier or a subgroup call that some lanes may not reach, by WGSL's uniformity analysis.

Each function becomes a graph in which a value, or the reaching of a statement, points to what it depends on.
A barrier is refused if it leads to something that differs between lanes. If it leads to a parameter, each
caller has to show that its argument is uniform.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shadegrad.shaders.language import syntax
from shadegrad.shaders.language.calls import ATOMICS, SUBGROUP_CALLS
from shadegrad.shaders.language.expressions import Symbol
from shadegrad.shaders.language.statements import NEXT, Statements


class _Node:
    __slots__ = ("needs", "varies")

    def __init__(self, *needs: "_Node", varies: str = "") -> None:
        self.needs = list(needs)
        self.varies = varies
        """What it is, if it may differ between lanes."""


def _reached(start: _Node, seen: set[_Node]) -> Iterator[_Node]:
    waiting = [start]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.needs
            yield node


class _Demand(NamedTuple):
    """A barrier or a subgroup call, as the template's author wrote it."""

    name: str
    at: int


class _Summary(NamedTuple):
    """A function as its callers see it. Input 0 is the reaching of the call, and the arguments follow."""

    demands: Mapping[int, _Demand]
    result_inputs: Iterable[int]
    result_varies: str


_Variables = dict[Symbol, _Node]


class Uniformity:
    def __init__(self, checked: Statements, *, subgroup: bool, browser: bool) -> None:
        """With `subgroup` it looks at subgroup calls, and otherwise at barriers.

        With `browser`, a value that is uniform counts as varying unless WGSL's own rules prove it so.
        """
        self.tokens, self.symbols, self.exits = checked.tokens, checked.symbols, checked.exits
        self.numbers, self.workgroup = checked.numbers, checked.shader.workgroup
        self.subgroup, self.browser = subgroup, browser
        self.summaries: dict[str, _Summary] = {}

    def function(self, node: syntax.Function) -> None:
        inputs = [_Node() for _ in range(len(node.parameters) + 1)]
        if node.name == "compute":
            inputs[1].varies = node.parameters[0].name
        self.flow, self.result = inputs[0], _Node()
        self.variables: _Variables = {
            self.symbols[id(parameter)]: each
            for parameter, each in zip(node.parameters, inputs[1:], strict=True)
        }
        self.demands: list[tuple[_Node, _Demand]] = []
        self.jumps: dict[str, list[_Variables]] = {}
        self.statement(node.body)

        demands: dict[int, _Demand] = {}
        seen: set[_Node] = set()
        for start, demand in self.demands:
            for reached in _reached(start, seen):
                if reached.varies:
                    raise self.tokens.error(
                        demand.at,
                        f"every lane must reach {demand.name} together, but here that depends on "
                        f"{reached.varies}. Move it out of the if or loop, and guard loads and stores rather "
                        "than returning early",
                    )
                if reached in inputs:
                    demands[inputs.index(reached)] = demand
        if not self.browser and self.tokens.origin(node.at).startswith("include/team.wgsl.j2:"):
            # A reduction gives one result to all lanes of a team, which may be the whole workgroup.
            self.result = _Node()
        sources = list(_reached(self.result, set()))
        self.summaries[node.name] = _Summary(
            demands,
            [at for at, each in enumerate(inputs) if each in sources],
            next((source.varies for source in sources if source.varies), ""),
        )

    def statement(self, node: syntax.Statement | None) -> None:
        match node:
            case syntax.Block():
                for statement in node.statements:
                    self.statement(statement)
                    if "next" not in self.exits[id(statement)]:
                        break
            case syntax.Declaration():
                self.variables[self.symbols[id(node)]] = self.value(node.value)
            case syntax.Assignment():
                before, value = self.value(node.target), self.value(node.value)
                whole = node.operator == "=" and isinstance(node.target, syntax.Name)
                if (symbol := self.symbols[id(syntax.root_of(node.target))]) in self.variables:
                    self.variables[symbol] = value if whole else _Node(before, value)
            case syntax.CallStatement():
                self.value(node.call)
            case syntax.Jump(kind="return"):
                self.result.needs.append(self.value(node.value))
            case syntax.Jump():
                self.jumps[node.kind].append(dict(self.variables))
            case syntax.If():
                self.conditional(node)
            case syntax.Loop():
                self.loop(node)

    def merge(self, names: Iterable[Symbol], paths: list[_Variables]) -> None:
        self.variables = {}
        for symbol in names:
            values = list(dict.fromkeys(path[symbol] for path in paths))
            self.variables[symbol] = values[0] if len(values) == 1 else _Node(*values)

    def conditional(self, node: syntax.If) -> None:
        entry, before = self.flow, self.variables
        guard, ends, paths = entry, [], []
        for condition, block in [*node.branches, (None, node.otherwise)]:
            self.flow, self.variables = guard, dict(before)
            self.flow = guard = self.value(condition)
            self.statement(block)
            ends.append(self.flow)
            if "next" in self.exits[id(block)]:
                paths.append(self.variables)
        self.merge(before, paths)
        # Lanes meet again after the statement only if none can leave it in another way.
        self.flow = entry if self.exits[id(node)] == NEXT else _Node(*ends)

    def loop(self, node: syntax.Loop) -> None:
        self.statement(node.start)
        entry, outer = self.flow, self.jumps
        top = {symbol: _Node(value) for symbol, value in self.variables.items()}
        self.flow = again = _Node(entry)
        self.variables = dict(top)
        self.jumps = {"break": [dict(top)] if node.condition else [], "continue": []}
        condition = self.value(node.condition)
        self.flow = self.flow if self.is_even(node) and not self.browser else condition
        self.statement(node.body)
        goes_on = all("next" in self.exits[id(statement)] for statement in node.body.statements)
        if paths := self.jumps["continue"] + [self.variables] * goes_on:
            self.merge(top, paths)
            self.statement(node.step)
            again.needs.append(self.flow)
            for symbol, value in top.items():
                value.needs.append(self.variables[symbol])
        self.merge(top, self.jumps["break"])
        self.flow, self.jumps = entry if self.exits[id(node)] == NEXT else self.flow, outer

    def is_even(self, loop: syntax.Loop) -> bool:
        """Whether lanes stride over a constant multiple of the workgroup, and so all loop equally often."""
        match loop:
            case syntax.Loop(
                start=syntax.Declaration(value=syntax.Name(name="lane")),
                condition=syntax.Chain(first=syntax.Name(), rest=[("<", bound)]),
                step=syntax.Assignment(operator="+=", value=step),
            ):
                stride, end = self.numbers.get(id(step)), self.numbers.get(id(bound))
                return bool(stride == (self.workgroup,) and end and end[0] % self.workgroup == 0)
        return False

    def value(self, node: syntax.Expression | None) -> _Node:
        match node:
            case syntax.Name():
                symbol = self.symbols[id(node)]
                if symbol in self.variables:
                    return _Node(self.flow, self.variables[symbol])
                return _Node(self.flow, varies=self.varies(symbol))
            case syntax.Chain():
                entry, total = self.flow, self.value(node.first)
                for operator, operand in node.rest:
                    if operator in ("&&", "||"):
                        self.flow = total
                    total = _Node(total, self.value(operand))
                self.flow = entry
                return total
            case syntax.Call():
                return self.call(node)
            case syntax.Member():
                return self.value(node.base)
            case syntax.Index():
                return _Node(self.value(node.base), self.value(node.index))
            case syntax.Unary():
                return self.value(node.operand)
        return self.flow

    def call(self, node: syntax.Call) -> _Node:
        name, inputs = node.callee.name, [self.flow, *map(self.value, node.arguments)]
        if summary := self.summaries.get(name):
            for at, demand in summary.demands.items():
                # An error points into the called function if the fault is there, and it is in the same file.
                files = {self.tokens.origin(each).rpartition(":")[0] for each in (node.at, demand.at)}
                outer = _Demand(f"{demand.name} in {name}", node.at)
                self.demands.append((inputs[at], demand if at and len(files) == 1 else outer))
            return _Node(
                self.flow, *(inputs[at] for at in summary.result_inputs), varies=summary.result_varies
            )
        if name in (SUBGROUP_CALLS if self.subgroup else ("workgroupBarrier",)):
            self.demands.append((self.flow, _Demand(f"{name}()", node.at)))
            if name == "subgroupShuffleXor":
                self.demands.append((inputs[2], _Demand(f"{name}() with the same mask", node.at)))
        varies = name in SUBGROUP_CALLS or name in ATOMICS
        return _Node(*inputs, varies=f"the result of {name}" if varies else "")

    def varies(self, symbol: Symbol) -> str:
        """Describes a name of the top level, if its value may differ between lanes."""
        name = symbol.name
        if symbol.kind == "output":
            return self.unproven(f"a load of {name.removesuffix('_data')}")
        if symbol.kind == "shared":
            # Without a race, lanes that load one element get one value. The index counts by itself.
            return self.unproven(f"the shared array {name}")
        if symbol.kind == "private" and name != "subgroup_lane":
            # What was assigned to these is not followed.
            return self.unproven(f"a load of {name.removesuffix('_origin')}" if "_origin" in name else name)
        return name if symbol.kind == "private" else ""

    def unproven(self, what: str) -> str:
        return f"{what}, which a browser cannot prove to be the same in all lanes" if self.browser else ""
