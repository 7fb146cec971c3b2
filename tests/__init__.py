"""A real package, so that no installed one named `tests` can hide it from worker processes."""
