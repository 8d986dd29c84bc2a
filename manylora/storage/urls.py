"""The text of URLs: recognising one, hiding its credentials, and checking that it lies under a prefix."""

import re

from manylora.errors import ManyLoraError, show

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*"
_URL = re.compile(rf"({_SCHEME}::)*{_SCHEME}://")
_PREFIX = re.compile(rf"{_SCHEME}://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?(?P<path>(/[^/]+)*)/?", re.ASCII)
# A store may take these for a glob, a query, an escape, a separator, a revision or another URL.
_SPECIAL = re.compile(r"[*?\[\]{}#%\\/;@]|::")


def is_url(source: object) -> bool:
    return isinstance(source, str) and bool(_URL.match(source))


def without_credentials(source: str) -> str:
    """Returns a URL without its user, password and query. Any other text is returned as it is."""
    if not is_url(source):
        return source
    scheme, _, rest = source.partition("://")
    rest = re.sub(r"^([^/?]*:.*|[^/?]*)@", "***@", rest, flags=re.DOTALL)  # a password may hold any character
    return f"{scheme}://" + re.sub(r"[?#].*", "?***", rest, flags=re.DOTALL)


def is_plain_segment(name: str) -> bool:
    """Whether every store takes this for the name of one file or folder."""
    return name.isprintable() and bool(name.strip(". ")) and not _SPECIAL.search(name)


def check_prefix(flag: str, prefix: str) -> None:
    found = _PREFIX.fullmatch(prefix)
    if not found or prefix.lower().startswith(("file:", "local:")) or not _is_plain(found["path"]):
        raise ManyLoraError(
            f"{flag} is {show(without_credentials(prefix))}; expected a folder's path, or a URL such as "
            "s3://bucket/prefix, with no credentials, query or pattern"
        )


def lies_under(url: str, prefix: str) -> bool:
    """Whether the URL is the prefix, followed only by plain segments."""
    prefix = prefix.removesuffix("/")
    return url.startswith(prefix) and _is_plain(url.removeprefix(prefix).removesuffix("/"))


def _is_plain(path: str) -> bool:
    first, *segments = path.split("/")
    return not first and all(map(is_plain_segment, segments))
