"""Detection and redaction of passwords, tokens and URL signatures in text."""

import re

_MASK = "***"
_SECRET_PARAMETER_NAME = r"(?:sig|[\w-]*(?:signature|token|key|secret|credential|password|auth)[\w-]*)"
# Each pattern matches a harmless prefix as its one group, followed by the secret.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # A password. `urlsplit` misses one that contains `/`, as AWS secret keys do.
        r"(://)[^/\s]*:\S*(?=@)",
        # A token as the user name. In other schemes, the name before `@` is an account or a container.
        r"(\b(?:s3a?|hf|https?|rerun)://)[^/\s]+(?=@)",
        # A signed URL. Each provider has its own parameter names.
        r"((?<![\w+])https?://[^\s?]*\?)[^\s'\"]+",
        rf"(\?(?:[^\s&]*&)*?{_SECRET_PARAMETER_NAME}=)[^\s'\"]+",
        r"((?<![a-z0-9])hf_)[a-z0-9]{30,}",
    )
]
_PASSWORD_WITHOUT_SCHEME = re.compile(r"^(?:[\w.-]+=)*[\w.-]+:(?!//|(?<=\d:)\d\d(?![A-Za-z0-9])).*@")
"""`user:password@` at the start of a value, or after `--option=` or `stage.key=`. A time of day does not match."""


def redact_credentials(text: str) -> str:
    """Return `text`, such as an error message, with every secret replaced by a mask."""
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text


def has_credentials(value: str) -> bool:
    """Return whether `value`, which is one argument, URI or setting, contains a secret."""
    value = re.sub(r"\s", "_", value)  # whitespace ends a URI in a message, but not within one value
    return any(pattern.search(value) for pattern in (*_PATTERNS, _PASSWORD_WITHOUT_SCHEME))
