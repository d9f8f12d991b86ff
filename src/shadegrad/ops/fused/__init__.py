"""Ops that stand for several calls of a captured graph, each beside the pattern that puts it in."""

import importlib
import pkgutil

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
