"""The error of a rank that has done nothing wrong itself."""


class RankError(RuntimeError):
    """Another rank has failed, has gone, or does not answer."""

    @classmethod
    def gone(cls, who: str) -> "RankError":
        return cls(f"{who} has gone.")

    @classmethod
    def silent(cls, who: str, timeout: float) -> "RankError":
        return cls(
            f"{who} has not answered within the timeout, {timeout:g} s. It is stuck or cut off, "
            "or the ranks have made different calls."
        )
