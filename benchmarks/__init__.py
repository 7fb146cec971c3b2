"""Speed and quality measurements. Run them with `make bench`; docs/benchmarks.md has results."""
