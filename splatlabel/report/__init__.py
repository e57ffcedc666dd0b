"""`splatlabel report`: HTML pages on a store's scans, and lists of the scans that pass a filter."""

from splatlabel.report.scans import read_corpus
from splatlabel.report.site import write_pages


def write_report(uri: str, *, out: str | None = None) -> str:
    """Write the report on the store at `uri` to `out` (by default `uri/report`), and return the index page's URI."""
    return write_pages(read_corpus(uri), out=out)
