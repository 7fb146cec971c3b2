"""The settings of a job: their sections, their stages, and reading and writing them."""
