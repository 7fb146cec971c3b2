"""`recloom report`."""

from recloom.cli.arguments import RunFolder


def report(run: RunFolder) -> None:
    """Write RUN/report.html, also for a run that has not finished."""
    from recloom.job.report.page import write_report

    print(write_report(run))
