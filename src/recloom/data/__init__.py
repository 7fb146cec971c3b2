"""From files to batches.

A `Source` streams a file, and `infer_columns` gives each column a role. A `Dataset` learns an
`Encoder` from the training rows and encodes every row once, into a cache that a `Loader` streams.
`recloom.job` is this package's only user.
"""

__all__: list[str] = []
