"""What a run found, and whether that meets the targets. It all survives a trip through JSON."""

import dataclasses
import json
import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Self

BACKENDS = ("vulkan", "webgpu")

Value = float | str
"""A number, or a word for why there is none."""
Values = dict[str, Value]
FAULTS = ("wrong", "failed")


@dataclass
class Row:
    name: str
    values: Values
    """By backend."""
    unit: str = ""
    least: dict[str, float] = field(default_factory=dict)
    most: dict[str, float] = field(default_factory=dict)
    """The targets, by backend."""
    milliseconds: Values = field(default_factory=dict)
    """By contender."""
    notes: list[str] = field(default_factory=list)

    def verdict(self, backend: str) -> str | None:
        """met, missed, open where a figure is lacking, or None where nothing is asked."""
        value = self.values.get(backend)
        if value in FAULTS:
            return "missed"
        if isinstance(value, str):
            return {"passed": "met", "no rival": None}.get(value, "open")
        if value is None or backend not in self.least | self.most:
            return None
        return "met" if self.least.get(backend, value) <= value <= self.most.get(backend, value) else "missed"


@dataclass
class Table:
    key: str
    title: str
    goal: str = ""
    """What the targets of its rows come to, in words."""
    least_mean: float | None = None
    """The target for the geometric mean of its rows."""
    charted: bool = False
    """Whether its rows are speed-ups over the fastest correct peer."""
    rows: list[Row] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)

    def verdict(self, backend: str) -> str:
        verdicts = Counter(row.verdict(backend) for row in self.rows)
        judged, lacking = verdicts["met"] + verdicts["missed"], verdicts["open"] + len(self.not_run)
        if not judged:
            return "not measured" if lacking else "-"
        if verdicts["missed"]:
            return f"missed in {verdicts['missed']} of {judged}" + f", {lacking} not measured" * bool(lacking)
        return f"incomplete: met in {judged}, {lacking} not measured" if lacking else "met"

    def mean_verdict(self, backend: str) -> str:
        values = [row.values.get(backend) for row in self.rows]
        numbers = [value for value in values if isinstance(value, float)]
        if any(value in FAULTS for value in values):
            return "missed: a case is wrong or failed"
        if not numbers:
            return "not measured"
        mean, cases = statistics.geometric_mean(numbers), len(self.rows) + len(self.not_run)
        if len(numbers) < cases:
            return f"incomplete: {mean:.2f}x over {len(numbers)} of {cases}"
        return f"{'met' if mean >= self.least_mean else 'missed'}: {mean:.2f}x"


@dataclass
class Results:
    device: str
    """Its name and its driver, and whether that is a software driver."""
    scale: int = 1
    setting: dict[str, str] = field(default_factory=dict)
    """The command, the host and the versions."""
    tables: list[Table] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Only ours can fail a run."""

    def add(self, later: Self) -> None:
        """Takes in a later run on the same device. Its rows replace those of the same name."""
        for name, value in later.setting.items():
            if self.setting.setdefault(name, value) != value:
                self.setting[name] += f"; {value}"
        self.failures += later.failures
        tables = {table.key: table for table in self.tables}
        for theirs in later.tables:
            ours = tables.setdefault(theirs.key, theirs)
            ours.rows = list({row.name: row for row in (*ours.rows, *theirs.rows)}.values())
            ours.not_run = [step for step in ours.not_run if step in theirs.not_run]
        self.tables = list(tables.values())

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=1)

    @classmethod
    def from_json(cls, text: str) -> Self:
        saved = json.loads(text)
        tables = [Table(**each | {"rows": [Row(**row) for row in each["rows"]]}) for each in saved["tables"]]
        return cls(**saved | {"tables": tables})
