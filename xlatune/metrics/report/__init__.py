"""report.html: a run's folder as one page, which needs no network and runs no script."""

from upath import UPath

from xlatune.checkpoint.ownership import Manifest, write_own
from xlatune.errors import first_line
from xlatune.metrics.report.page import page
from xlatune.utils.console import warn
from xlatune.utils.filenames import REPORT


def write_report(output: UPath) -> None:
    """From the folder's files alone. A failure is only a warning, since the run that it reports on is saved."""
    try:
        if Manifest(output).foreign([REPORT]):
            warn(f"There is no new report, as {output / REPORT} is not as xlatune wrote it. Move it to get one.")
        else:
            write_own(output, {REPORT: page(output).encode()})
    except Exception as error:  # of any store, and of files that anyone may have edited
        warn(f"The report is not written: {first_line(error)}")
