"""A store's URL. It may hold a password, so no message quotes it whole."""

from collections.abc import Collection
from dataclasses import dataclass
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

from towline import InvalidArgument, _arguments
from towline.integrations._settings import suggestion

_SCHEMES = ("towline", "mooncake", "redis", "rediss", "valkey", "valkeys", "unix")
NO_SENTINEL = "Sentinel is not supported; give an address that follows the primary, or a node of a cluster"


@dataclass(frozen=True, repr=False)
class Url:
    parts: SplitResult
    query: dict[str, str]

    @property
    def scheme(self) -> str:
        return self.parts.scheme

    @property
    def address(self) -> str:
        return self.parts.netloc.rpartition("@")[2]

    @property
    def name(self) -> str:
        return f"{self.scheme}://{self.address}{self.parts.path}"

    @property
    def secrets(self) -> list[str]:
        in_query = [value for name, value in self.query.items() if "password" in name]
        return [unquote(self.parts.password or ""), *in_query]

    def allow_only(self, parameters: Collection[str]) -> None:
        for name in self.query:
            if name not in parameters:
                # After a password with a bare "&", the name is a piece of that password.
                shown = (
                    "one of its parameters" if any("password" in one for one in self.query) else repr(name)
                )
                raise InvalidArgument(
                    f"{self.name} does not take {shown}",
                    reason="bad_setting",
                    hint=suggestion(name, parameters),
                )

    def allow_only_an_address(self) -> None:
        if "@" in self.parts.netloc or self.parts.path.strip("/"):
            raise InvalidArgument(f"a {self.scheme}:// URL has no user, password or path")


def parse(text: str) -> Url:
    text = _arguments.text(text, "the store's URL").strip()
    scheme, has_scheme, rest = text.partition("://")
    scheme, rest = (scheme.lower(), rest) if has_scheme else ("towline", text)
    scheme = "towline" if scheme == "tcp" else scheme
    if "sentinel" in scheme:
        raise InvalidArgument(NO_SENTINEL)
    if scheme not in _SCHEMES:
        raise InvalidArgument(
            f"the store's URL must start with one of {', '.join(_SCHEMES)}",
            hint=suggestion(scheme, _SCHEMES),
            reason="bad_setting",
        )
    try:
        parts = urlsplit(f"{scheme}://{rest}")
        # An "@" after the host means that a password has ended the host early.
        well_formed = parts.port != 0 and not parts.fragment and "@" not in parts.path + parts.query
    except ValueError:
        well_formed = False
    if not well_formed:
        raise InvalidArgument(
            f"the store's URL is not of the form {scheme}://host:port, with a port from 1 to 65535",
            reason="bad_setting",
            hint="put an IPv6 address in brackets, and percent-escape any of /?#&@ in a password",
        )
    return Url(parts, dict(parse_qsl(parts.query, keep_blank_values=True)))
