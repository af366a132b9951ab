"""Keeps the files of version 0.1 loadable. Importing it registers the names that they use."""

from pairkit._compat import pickles, programs  # noqa: F401
