"""Takes the secrets out of URLs, before these go into a message or a store."""

import re

_CREDENTIALS = re.compile(
    r"""(?<=://) [^\s/:\[]* : (?!\d+[/?]) (?:(?!://)[^\s])*? @ (?![^\s/?]*@)  # user:password@
    | (?:(?<=http://)|(?<=https://)) [^\s/?]* @  # a token; other schemes put a mere name there
    """,
    re.IGNORECASE | re.VERBOSE,
)
_QUERY = re.compile(
    r"""( https?://[^\s?]* | ://[^\n?]*(?=\?[^\s/]*=) )  # any other "?" is part of a glob
    \? (?: (?:(?!://).)* & [\w-]+ = )? \S*?  # up to its last parameter, past any spaces
    (?= ['")\]>:;,]* (?:\s|$) )  # what ends a clause of the message stays
    """,
    re.IGNORECASE | re.VERBOSE,
)


def redacted(text: str) -> str:
    """`text` without the credentials and the query string of any URL in it."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))
