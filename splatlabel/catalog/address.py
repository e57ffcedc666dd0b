"""The address of a running catalog. This module does not import Rerun."""

import re
from dataclasses import dataclass
from urllib.parse import quote, unquote

from splatlabel.common.errors import InputError

DEFAULT_DATASET = "splatlabel"
DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 51234
_URL_PATTERN = re.compile(
    r"(?P<server>rerun(\+https?)?://[-\w.:\[\]]+)(/(dataset/)?(?P<dataset>[-\w.%]+))?/?", re.ASCII
)


@dataclass(frozen=True, kw_only=True)
class CatalogAddress:
    server: str
    """The scheme, host and port."""
    dataset: str = DEFAULT_DATASET

    @property
    def url(self) -> str:
        return self.server if self.dataset == DEFAULT_DATASET else f"{self.server}/{quote(self.dataset, safe='')}"


def parse_address(url: str) -> CatalogAddress:
    """Parse the value of `--catalog`."""
    if not (match := _URL_PATTERN.fullmatch(url)):
        raise InputError(
            f"--catalog {url}: not a catalog URL", "use rerun+http://HOST:PORT, and append /NAME for another dataset"
        )
    return CatalogAddress(server=match["server"], dataset=unquote(match["dataset"] or DEFAULT_DATASET))
