"""One module a comparison. Each has `compare(bench: Bench) -> Comparison`."""
