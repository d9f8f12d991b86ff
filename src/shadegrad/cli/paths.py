"""How every command treats the flags that take a path."""

import argparse
import os
from pathlib import Path
from typing import Any

_PATH_METAVARS = ("FILE", "DIR", "PATH", "DATA")


class StoreOnce(argparse.Action):
    """Like argparse's `store`. If the flag's metavar names a path, it expands `~` and refuses a repeat.

    A later number may override an earlier one, while a second file or JSON object is usually meant to be
    used as well.
    """

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if self.option_strings and str(self.metavar).startswith(_PATH_METAVARS):
            if (first := getattr(namespace, self.dest)) is not self.default:
                raise argparse.ArgumentError(
                    self, f"given twice ({first} and {values}), but it takes one path"
                )
            if isinstance(values, str | Path):
                # The shell does not expand `~` in `--flag=~/name`.
                values = type(values)(os.path.expanduser(values))
        elif self.metavar == "JSON" and getattr(namespace, self.dest) is not self.default:
            raise argparse.ArgumentError(self, "given twice; put everything into one JSON object")
        setattr(namespace, self.dest, values)
