"""A worker's side of `children`: it logs each item before and after, so that a crash has a culprit."""

import json
import os
import resource
import signal
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import NoReturn

from shadegrad.core.errors import Error

from ..children import ITEM_SECONDS, Json

Items = Mapping[str, Callable[[], Json]]


def serve(start: Callable[[Json], tuple[Json, Items]]) -> NoReturn:
    """`start` takes the request, opens the device, and gives what to say of it and the items."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    request = json.load(sys.stdin)
    with open(sys.argv[1], "w") as file:
        log = partial(print, file=file, flush=True)
        # With no handler the alarm ends the process, even inside a compiler that hangs.
        signal.alarm(ITEM_SECONDS)
        try:
            opening, items = start(request)
        except Error as error:
            sys.exit(" ".join(str(error).split()))
        log(json.dumps(opening | {"items": list(items)}))
        for item in items if request["items"] is None else request["items"]:
            log(json.dumps({"item": item}))
            signal.alarm(ITEM_SECONDS)
            try:
                result = items[item]()
            except Error as error:
                result = {"failure": f"ERROR: {error}"}
            log(json.dumps({"item": item, "result": result}))
    # A mock need not survive its driver's teardown.
    os._exit(0)
