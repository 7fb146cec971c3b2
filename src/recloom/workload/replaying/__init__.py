"""Timing a workload's batches on the operator, and on its peers."""
