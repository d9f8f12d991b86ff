"""long_case.py NAME SCHEDULE: checks a case with a long reduction as `test-ops` would, on Vulkan."""

import json
import sys
from dataclasses import asdict

import shadegrad as sg
from shadegrad.core.cases import Case, Input, integers, normal
from shadegrad.runtime.registry import OPS
from shadegrad.testing import runner

KEYS, HEAD_SIZE, DEPTH, COLUMNS = 70_000, 16, 600_001, 9_000_000


def attention(queries):
    keys = Input((1, 1, KEYS, HEAD_SIZE))
    return {"q": Input((1, 2, queries, HEAD_SIZE)), "k": keys, "v": keys}


def attention_backward(queries):
    inputs = attention(queries)
    return Case(grad=inputs["q"], **inputs, out=inputs["q"], lse=Input((1, 2, queries)))


row = Input((1, COLUMNS), fill=normal(2))
target = Input((1,), "i32", integers(COLUMNS - 100, COLUMNS - 1))
CASES = {
    "attention/one_query": Case(**attention(1), return_lse=True),
    "attention/many_queries": Case(**attention(37), return_lse=True),
    "attention_backward/one_query": attention_backward(1),
    "attention_backward/many_queries": attention_backward(37),
    "out_prod": Case(a=Input((DEPTH, 12)), b=Input((DEPTH, 9))),
    "softmax": Case(x=row),
    "cross_entropy": Case(logits=row, target=target),
    # Without smoothing, the target's own element would hide any error in the others.
    "cross_entropy_backward": Case(logits=row, target=target, grad=1.0, label_smoothing=1.0),
}

name, schedule = sys.argv[1:]
device = sg.device("vulkan")
result = runner.run("test", runner.Job(OPS[name.partition("/")[0]], CASES[name], schedule), device)
print(json.dumps({**asdict(result), "loop_steps": device.limits.loop_steps}))
