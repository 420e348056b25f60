"""The values of `format`, as patterns for a whole string."""

from collections.abc import Iterator
from itertools import product


def _any(*options: str) -> str:
    return f"({'|'.join(options)})"


_HEX = "[0-9a-fA-F]"

_LEAP = "(0[48]|[2468][048]|[13579][26])"
_DAY = _any(
    r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])", "(0[13-9]|1[0-2])-(29|30)", "(0[13578]|1[02])-31"
)
_DATE = _any(rf"\d{{4}}-{_DAY}", rf"(\d\d{_LEAP}|({_LEAP}|00)00)-02-29")
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = _any(rf"{_MINUTE}:[0-5]\d(\.\d+)?([zZ]|[+-]{_MINUTE})", r"23:59:60(\.\d+)?[zZ]")
_HOURS = "T" + _any(r"\d+H(\d+M(\d+S)?)?", r"\d+M(\d+S)?", r"\d+S")
_DAYS = _any(r"\d+Y(\d+M(\d+D)?)?", r"\d+M(\d+D)?", r"\d+D")

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"
_LAST_TWO = _any(f"{_GROUP}:{_GROUP}", _IPV4)


def _up_to(groups: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{groups - 1}}})?" if groups else ""


_IPV6 = _any(
    f"({_GROUP}:){{6}}{_LAST_TWO}",
    *(f"{_up_to(5 - after)}::({_GROUP}:){{{after}}}{_LAST_TWO}" for after in range(6)),
    f"{_up_to(6)}::{_GROUP}",
    f"{_up_to(7)}::",
)
_IPV4_PREFIX = rf"{_IPV4}/(3[0-2]|[12]?\d)"
_IPV6_PREFIX = rf"{_IPV6}/(12[0-8]|1[01]\d|[1-9]?\d)"


def _prefix_lengths(lengths: range) -> str:
    return "/" + _any(*map(str, lengths))


def _ipv4_networks() -> Iterator[str]:
    """The bits after the prefix are zero."""
    yield r"0\.0\.0\.0/0"
    for octets, bits in product(range(4), range(1, 9)):
        last = _any(*map(str, range(0, 256, 2 ** (8 - bits))))
        yield rf"({_OCTET}\.){{{octets}}}{last}(\.0){{{3 - octets}}}/{8 * octets + bits}"


def _ipv6_networks() -> Iterator[str]:
    """The same, where only the zeros at the end are left out."""
    yield "::" + _prefix_lengths(range(129))
    for groups, bits in product(range(8), range(1, 17)):
        zeros, spare = divmod(16 - bits, 4)
        digit = "".join(f"{value:x}" for value in range(0, 16, 2**spare))
        last = f"({_HEX}{{0,{3 - zeros}}}(?i:[{digit}])0{{{zeros}}}|0)"
        length = 16 * groups + bits
        lengths = _prefix_lengths(range(length, 129 if bits == 16 else length + 1))
        yield f"({_GROUP}:){{{groups}}}{last}{'::' * (groups < 7)}{lengths}"


_IPV4_NETWORK = _any(*_ipv4_networks())
_IPV6_NETWORK = _any(*_ipv6_networks())

_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOSTNAME = rf"(?=.{{1,253}}$){_LABEL}(\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_DOMAIN_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
_EMAIL = rf"{_WORD}(\.{_WORD})*@({_DOMAIN_LABEL}(\.{_DOMAIN_LABEL})*|\[{_IPV4}\])"


def _uri_character(others: str) -> str:
    return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"({_uri_character(':')}*@)?(\[{_IPV6}\]|{_uri_character('')}*)(:\d*)?"
_SEGMENTS = f"(/{_uri_character(':@')}*)*"
_ROOTED = _any(f"//{_AUTHORITY}{_SEGMENTS}", f"/({_uri_character(':@')}+{_SEGMENTS})?", "")
_QUERY = rf"(\?{_uri_character(':@/?')}*)?(#{_uri_character(':@/?')}*)?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*:"
_URI = f"{_SCHEME}({_ROOTED}|{_uri_character(':@')}+{_SEGMENTS}){_QUERY}"
_URI_REFERENCE = _any(_URI, f"({_ROOTED}|{_uri_character('@')}+{_SEGMENTS}){_QUERY}")
_VARIABLE = r"\w+(\.\w+)*(\*|:[1-9]\d{0,3})?"
_POINTER = "(/([^~/]|~[01])*)*"


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(digit: str, padding: str) -> str:
    return f"({digit}{{4}})*({digit}{{2}}(==){padding}|{digit}{{3}}={padding})?"


# No other string has these formats, so they can be ruled out as well as demanded.
COMPLETE = {
    "date": _DATE,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": _uuid(),
    "json-pointer": _POINTER,
    "uri": _URI,
    "uri-reference": _URI_REFERENCE,
}
# These leave out rare spellings, such as an e-mail address in quotes.
FORMATS = COMPLETE | {
    "date-time": f"{_DATE}[tT]{_TIME}",
    "time": _TIME,
    "duration": "P" + _any(f"{_DAYS}({_HOURS})?", _HOURS, r"\d+W"),
    "email": _EMAIL,
    "idn-email": _EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "iri": _URI,
    "iri-reference": _URI_REFERENCE,
    "uri-template": rf"({_uri_character(':@/?#')}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*",
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
    # Those of pydantic and OpenAPI.
    "url": _URI,
    "multi-host-uri": _URI,
    "name-email": _any(_EMAIL, rf"\w+( \w+)* <{_EMAIL}>"),
    "ipvanyaddress": _any(_IPV4, _IPV6),
    "ipv4interface": _IPV4_PREFIX,
    "ipv6interface": _IPV6_PREFIX,
    "ipvanyinterface": _any(_IPV4_PREFIX, _IPV6_PREFIX),
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": _any(_IPV4_NETWORK, _IPV6_NETWORK),
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "byte": _base64("[A-Za-z0-9+/]", ""),
    "base64": _base64("[A-Za-z0-9+/]", ""),
    "base64url": _base64(r"[\w-]", "?"),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
}
# These say what a string is for, and any string will do.
FREE = {"binary", "password", "path", "file-path", "directory-path", "unknown"}
# zod's names for the pattern that it puts beside them.
NAMES_OF_PATTERNS = {
    *("cuid", "cuid2", "ulid", "xid", "ksuid", "nanoid", "emoji", "e164", "mac", "hex"),
    *("cidrv4", "cidrv6", "lowercase", "uppercase", "starts_with", "ends_with", "includes"),
    *(
        f"{digest}_{encoding}"
        for digest in ("md5", "sha1", "sha256", "sha384", "sha512")
        for encoding in ("hex", "base64", "base64url")
    ),
}
