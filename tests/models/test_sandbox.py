import enum
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shadegrad.models import sandbox
from shadegrad.models.sandbox import RenderError, render

ENDLESS = "{% set r = range(99999) %}{% for _ in r %}{% for _ in r %}{% endfor %}{% endfor %}"
NESTED = "{% set n = namespace(a='a') %}{% for _ in range(28) %}{% set n.a = [n.a, n.a] %}{% endfor %}"
HIDDEN = "{% set n = namespace(a='A' * 500000) %}"


def echo(value):
    return render("{{ x }}", {"x": value})


def doubling(step):
    return "{% set n = namespace(a='ab') %}{% for _ in range(28) %}" + step + "{% endfor %}{{ n.a | length }}"


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10 ** 8 }}",
        "{{ 'a' | center(10 ** 8) }}",
        "{{ 'a'.ljust(10 ** 8) }}",
        "{{ '%100000000s' % 'a' }}",
        "{{ '%*s' | format(10 ** 8, 'a') }}",
        "{{ '{:{}}'.format('a', 10 ** 8) }}",
        "{{ ('a' * 10000).replace('a', 'b' * 10000) }}",
        "{{ ['a' * 10000] | map('replace', 'a', 'b' * 10000) | list }}",
        "{{ range(10000) | join('b' * 10000) }}",
        "{{ ('b' * 10000).join('a' * 10000) }}",
        "{{ ('a\n' * 10000) | indent(10000) }}",
        "{{ [[1]] | tojson(indent=10 ** 8) }}",
        doubling("{% set n.a = n.a ~ n.a %}"),
        doubling("{% set n.a = n.a + n.a %}"),
        doubling("{% set n.a %}{{ n.a }}{{ n.a }}{% endset %}"),
        HIDDEN + "{{ ([n] * 400) | join(attribute='a') | length }}",
        HIDDEN + "{{ ('{0.a}' * 400).format(n) | length }}",
        HIDDEN + "{{ ([n] * 400) | sort(attribute='a') | length }}",
        HIDDEN + "{{ raise_exception([n.a] * 400) }}",
    ],
)
def test_a_template_cannot_exhaust_memory(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 32 << 20)
    with pytest.raises(RenderError, match="too much memory"):
        render(template, {})
    assert echo("next") == "next"


def test_the_output_is_limited():
    with pytest.raises(RenderError, match="writes more than"):
        render("{% set a = 'a' * 40000 %}{% for _ in range(100) %}{{ a }}{% endfor %}", {})


def test_the_limits_grow_with_the_input(monkeypatch):
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 1 << 20)
    assert render("{{ x * 4 }}", {"x": "é😀" * 10**6}) == "é😀" * (4 * 10**6)


@pytest.mark.parametrize(
    "template",
    [
        ENDLESS,
        "{% set r = range(99999) %}{% for _ in r %}{% for _ in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) or f(n - 1) %}{% endif %}{% endmacro %}{{ f(50) }}",
        "{{ 7 ** (10 ** 7) }}",
        NESTED + "{{ n.a }}",
    ],
)
def test_a_template_cannot_hang(template, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RenderError, match="takes too long"):
        patch.setattr(sandbox, "CPU_SECONDS", 0.05)
        render(template, {})
    assert echo("next") == "next"


def test_subclasses_arrive_as_plain_values():
    role, level = enum.Enum("Role", {"USER": "user"}, type=str), enum.IntEnum("Level", "LOW")
    given = {1: [role.USER, level.LOW, np.float64(0.5), np.str_("a"), True, None]}
    assert echo(given) == "{1: ['user', 1, 0.5, 'a', True, None]}"


def test_each_thread_gets_its_own_reply():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, range(200))) == [str(each) for each in range(200)]


def test_a_worker_that_was_killed_is_replaced():
    echo("")
    sandbox._worker._process.kill()
    sandbox._worker._process.wait()
    assert echo("next") == "next"


def test_a_frozen_application_is_not_started_again(monkeypatch):
    sandbox._worker.stop()
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    with pytest.raises(RenderError, match="is not Python"):
        echo("")


def test_an_interrupt_ends_the_rendering(monkeypatch):
    monkeypatch.setattr(sandbox, "CPU_SECONDS", 60)
    echo("")
    worker = sandbox._worker._process
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
            render(ENDLESS, {})
    finally:
        signal.signal(signal.SIGINT, previous)
    assert worker.poll() is not None
    assert echo("next") == "next"


def test_a_fork_has_its_own_worker_and_none_outlives_its_parent():
    script = """
import os, sys
from shadegrad.models import sandbox
print(sandbox.render("before", {}), flush=True)
worker = sandbox._worker._process.pid
with sandbox._worker._lock:
    if not os.fork():
        print(sandbox.render("child", {}), sandbox._worker._process.pid == worker)
        sys.exit()
os.wait()
print(sandbox.render("parent", {}), sandbox._worker._process.pid == worker, flush=True)
os._exit(0)
"""
    # The workers share this stderr, so it only ends when they do.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("before\nchild False\nparent True\n", "")
