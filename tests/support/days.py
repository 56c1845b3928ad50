"""Another day, for xlatune and for the templates that transformers renders."""

import datetime
import tempfile
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def later(days):
    """With an empty token cache, as after a notebook's restart."""
    now = datetime.datetime.now() + datetime.timedelta(days)

    class Date(datetime.date):
        @classmethod
        def today(cls):
            return cls(now.year, now.month, now.day)

    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict("os.environ", XLATUNE_CACHE=cache),
        patch("datetime.date", Date),
        patch("transformers.utils.chat_template_utils.datetime", now=lambda: now),
    ):
        yield now.date()
