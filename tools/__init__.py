"""Set-up and benchmarks for a checkout; not part of the installed package."""
