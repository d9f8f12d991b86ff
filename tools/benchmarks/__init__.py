"""Times shadegrad beside its peers. Run `tools/bench`, or `python -m tools.benchmarks` in the checkout."""
