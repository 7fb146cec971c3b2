"""From files to batches.

A `Source` streams a file through one of the `formats`, `cells` reads its columns, and `inference`
gives each a role. A `Dataset` learns an `Encoder` from the training rows and encodes every row
once, into a cache that a `Loader` streams. `recloom.job` is this package's only user.
"""

__all__: list[str] = []
