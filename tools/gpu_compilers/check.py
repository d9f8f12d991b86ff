"""Compiles every shader of `test-ops` on each target, and says which crash, are invalid or spill."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from .children import Json, Outcome
from .targets import TARGETS


def deal(shaders: Mapping[str, Mapping[str, Json]]) -> dict[str, list[str]]:
    """Each target's share of the shaders that it uses. Every compiler gets each of its shaders once.

    Matrix kernels go to every target, since each generation's units take a path of their own.
    """
    users = defaultdict(list)
    for target, used in shaders.items():
        for key in used:
            users[TARGETS[target].driver, key].append(target)
    shares: dict[str, list[str]] = {target: [] for target in shaders}
    for (_, key), targets in users.items():
        # By the key, so that a shader stays with its target when others are added.
        chosen = targets[int(key, 16) % len(targets)]
        for target in targets if shaders[chosen][key]["matrices"] else [chosen]:
            shares[target].append(key)
    return shares


def failed(outcome: Outcome) -> bool:
    return bool(outcome.failure) or any(r.get("failure") or r["messages"] for r in outcome.results.values())


def report(target: str, outcome: Outcome) -> Iterator[str]:
    """A heading, then a line for each finding, with the first case that uses the shader."""
    if outcome.opening:
        results, shaders = outcome.results, outcome.opening["shaders"]
        failures, invalid, spilling = (
            sum(bool(result.get(name)) for result in results.values())
            for name in ("failure", "messages", "spills")
        )
        counts = f"{len(results)} of {len(shaders)} shaders, {failures} failed"
        counts += f", {invalid} with validation messages" * outcome.opening["validated"]
        if any(result.get("spills") is not None for result in results.values()):
            counts += f", {spilling} spill"
        yield f"{target}: {outcome.opening['device']}, {outcome.opening['driver']}: {counts}"
        for key, result in results.items():
            findings = [result["failure"]] if "failure" in result else []
            findings += [f"VALIDATION: {message}" for message in result.get("messages", [])]
            findings += [f"spills {result['spills']}"] if result.get("spills") else []
            for finding in findings:
                yield f"  {shaders[key]['kernel']} in {shaders[key]['case']}: {finding}"
    if outcome.failure:
        yield f"{target}: stopped outside any shader: {outcome.failure}"
