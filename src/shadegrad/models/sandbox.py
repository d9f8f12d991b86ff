"""Jinja's immutable sandbox, with bounds on the time and memory that a template may take.

Every value that a template makes is weighed. What could make a huge one in a single step is either
weighed beforehand or not offered.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

LONGEST_TEMPLATE = 200_000
LARGEST_VALUE = 1 << 20
"""Characters in one value, beyond eight times the input. All values together may have 64 times that."""
SECONDS = 3.0
"""Of processor time, and as much again for each 100,000 characters of input."""

_UNBOUNDED_FILTERS = ("batch", "center", "pprint", "slice", "striptags", "sum", "urlize", "wordwrap")
_UNBOUNDED_METHODS = ("center", "expandtabs", "ljust", "rjust", "to_bytes", "translate", "zfill", "encode")
_SEARCHES = ("strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition")


def _size(value: Any, most: float) -> int:
    """About the characters in a value, counted no further than `most`."""
    total, waiting = 0, [value]
    while waiting and total <= most:
        item = waiting.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, int):
            # Arithmetic is quadratic in the digits.
            total += item.bit_length() ** 2 // 64
        elif isinstance(item, Collection) and not isinstance(item, range | jinja2.Undefined):
            total += 4 * len(item)
            waiting += [*item, *item.values()] if isinstance(item, Mapping) else item
    return total


class _Meter:
    def __init__(self, given: int) -> None:
        self.largest = LARGEST_VALUE + 8 * given
        self._left = 64 * self.largest
        self._deadline = time.thread_time() + SECONDS * (1 + given / 100_000)

    def allow(self, size: int) -> None:
        if size > self.largest or self._left < 0:
            raise SecurityError("it needs too much memory")
        if time.thread_time() > self._deadline:
            raise SecurityError("it takes too long")

    def weigh(self, value: Any) -> Any:
        size = _size(value, self.largest)
        self._left -= size
        self.allow(size)
        return value

    def foresee(self, name: str, subject: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        """Refuses a filter or method that would make too much, or search too long."""
        if name not in ("join", "indent", "replace", "round", "format", "format_map", *_SEARCHES):
            return
        given = self.weigh([*args, *options.values()])
        widest = max((abs(x) if isinstance(x, int) else len(str(x)) for x in given), default=0)
        if name == "join":
            self.allow(len(subject) * widest)
        elif name == "round":
            self.allow(widest**2)
        elif name == "indent":
            self.allow(len(str(subject).splitlines()) * widest)
        elif name == "replace":
            named = dict(zip(("old", "new"), args, strict=False)) | dict(options)
            self.allow(str(subject).count(str(named.get("old"))) * len(str(named.get("new"))))
        elif name in _SEARCHES:
            self.allow(len(str(subject)) * widest // 256)
        else:
            self._foresee_format(str(subject), given)

    def _foresee_format(self, text: str, given: list[Any]) -> None:
        """A field may be as wide as any number in the text, or in the arguments if it takes one."""
        values = str(given)
        computed = "*" in text or re.search(r"\{[^{}]+\{", text)
        if computed and re.search(r"\}\d*\{[^{}]*\}\d*\}|\d\{|\}\d+\}", text):
            raise SecurityError("it formats with a width made of several parts")
        numbers = re.findall(r"\d+", text + values if computed else text)
        widest = max((int(each.lstrip("0")[:12] or 0) for each in numbers), default=0)
        self.allow((text.count("%") + text.count("{")) * (widest + len(values)))


_meter: ContextVar[_Meter] = ContextVar("meter")


@jinja2.pass_context
def _weigh(_: Context, value: Any) -> Any:
    return _meter.get().weigh(value)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters take Jinja's context before their subject.
    at = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def metered(*args: Any, **options: Any) -> Any:
        meter, subject = _meter.get(), args[at]
        if name == "join":
            subject = meter.weigh(list(subject))
        meter.foresee(name, subject, args[at + 1 :], options)
        result = function(*args[:at], subject, *args[at + 1 :], **options)
        return map(meter.weigh, result) if isinstance(result, Generator) else meter.weigh(result)

    return metered


class _Weighing(NodeTransformer):
    """Weighs what is written, joined, sliced or collected, and looks at the clock at each test and turn."""

    def generic_visit(self, node: nodes.Node, *args: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [self._weighed(each) for each in node.nodes]
        elif isinstance(node, nodes.For):
            node.test = node.test and self._weighed(node.test)
            node.body.insert(0, nodes.ExprStmt(self._weighed(nodes.Const(0))))
        elif isinstance(node, nodes.Block):
            raise SecurityError("it has a block tag")
        makes = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Compare | nodes.Test)
        makes |= isinstance(node, nodes.Tuple) and node.ctx == "load"
        makes |= isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        return self._weighed(node) if makes else node

    @staticmethod
    def _weighed(node: nodes.Node) -> nodes.Expr:
        return nodes.Filter(node, "weigh", [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """transformers' `{% generation %}` tag, which changes nothing in the text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """Without the contents, which can change after they were weighed."""
        return "<Namespace>"


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_fixed_date: ContextVar[datetime | None] = ContextVar("date", default=None)


@contextmanager
def dated(date: datetime) -> Iterator[None]:
    """Inside, templates that write the date write this one."""
    token = _fixed_date.set(date)
    try:
        yield
    finally:
        _fixed_date.reset(token)


def _strftime_now(pattern: str) -> str:
    if len(pattern) > 200:
        raise SecurityError("its date format is too long")
    return (_fixed_date.get() or datetime.now()).strftime(pattern)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it leaves HTML and accents as they are."""
    meter = _meter.get()
    meter.allow(1024 * (len(indent) if isinstance(indent, str) else indent or 0))
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return "".join(map(meter.weigh, encoder.iterencode(value)))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        extensions = [loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        offered = {**self.filters, "tojson": _tojson}
        self.filters = {
            name: _metered(name, f) for name, f in offered.items() if name not in _UNBOUNDED_FILTERS
        }
        self.filters["weigh"] = _weigh
        # Jinja's own use `%`, which formats when it is given text.
        self.tests["divisibleby"] = lambda value, by: int(value) % by == 0
        self.tests["even"] = lambda value: int(value) % 2 == 0
        self.tests["odd"] = lambda value: int(value) % 2 == 1
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        unbounded = isinstance(obj, str | int) and attr in _UNBOUNDED_METHODS
        return not unbounded and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **options: Any) -> Any:
        meter = _meter.get()
        method = getattr(function, "__wrapped__", function)
        own = {key: value for key, value in options.items() if key not in ("_loop_vars", "_block_vars")}
        if isinstance(text := getattr(method, "__self__", None), str):
            if method.__name__ == "join":
                args = (meter.weigh(list(args[0])),)
                meter.foresee("join", args[0], [text], {})
            else:
                meter.foresee(method.__name__, text, args, own)
        elif isinstance(function, Macro) and (function.catch_varargs or function.catch_kwargs):
            meter.weigh([args, own])
        meter.allow(0)
        return meter.weigh(super().call(context, function, *args, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Collection) and isinstance(times, int):
                    meter.allow(_size(items, meter.largest) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            meter.allow(left.bit_length() * right)
        elif operator == "%" and isinstance(left, str):
            meter.foresee("format", left, [right], {})
        return meter.weigh(super().call_binop(context, operator, left, right))


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    if len(source) > LONGEST_TEMPLATE:
        raise SecurityError(f"it has {len(source)} characters; the limit is {LONGEST_TEMPLATE}")
    sandbox = _Sandbox()
    tree = _Weighing().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


def render(source: str, variables: Mapping[str, Any]) -> str:
    """Raises whatever the template does, which may be any exception."""
    previous = _meter.set(meter := _Meter(_size(variables, float("inf"))))
    try:
        text: str = meter.weigh(_compiled(source).render(variables))
        return text
    finally:
        _meter.reset(previous)
