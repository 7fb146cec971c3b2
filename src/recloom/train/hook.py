"""The points at which the loop can be extended."""

from recloom.train.run import Run


class Hook:
    """Override what you need. Hooks are called in the order in which they were given."""

    def on_start(self, run: Run) -> None:
        """Before the first epoch."""

    def on_phase_start(self, run: Run) -> None:
        """Before an epoch's training, and again before its validation."""

    def on_step(self, run: Run) -> None:
        """After each batch of either phase; in training, after the optimizers' step."""

    def on_phase_end(self, run: Run) -> None:
        """When `run.metrics` holds the phase's results."""

    def on_end(self, run: Run) -> None:
        """After the last epoch or a stop."""

    def on_exception(self, run: Run) -> None:
        """On any error or interrupt, which `sys.exception()` returns and which then goes on."""
