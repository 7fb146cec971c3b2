"""`recloom report`."""

from recloom.cli.arguments import RunFolder


def report(run: RunFolder) -> None:
    """Write RUN/report.html, also for a run that has not finished."""
    from recloom._io.remote import Url, located
    from recloom.artifact.mirror import local_copy
    from recloom.job.report.page import write_report

    report = write_report(local_copy(run))
    if isinstance(place := located(run), Url):
        (place / report.name).upload(report)
    print(place / report.name)
