"""Keeps a kernel right where it is cut into launches."""

from collections.abc import Callable

from shadegrad.core.launch import Stage
from shadegrad.core.limits import Limits
from shadegrad.core.space import Space
from shadegrad.core.splitting import Splitter
from shadegrad.core.view import View


def split(space: Space, limits: Limits, error_flag: Callable[[str], View]) -> Stage:
    return Splitter(space, limits).stage()
