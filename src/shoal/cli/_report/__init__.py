"""`shoal report`: one page, with no script in it and nothing to fetch."""

from shoal.cli._report.command import run
