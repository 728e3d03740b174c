"""Reads XML that can refer to no other file and expand no entity."""

import re
from xml.etree.ElementTree import Element

from defusedxml import DTDForbidden, ElementTree

from dlio.errors import UsageError

_DECLARED_ENCODING = re.compile(r"""<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)""")
_DECODED_RIGHT = re.compile(r"utf.*|(windows-|cp)1252|iso-8859-1|latin-?1|(us-)?ascii", re.IGNORECASE)


def parse_xml(text: str, place: str) -> Element:
    """Return the root element. `place` names the file in messages."""
    declared = _DECLARED_ENCODING.match(text)
    if declared and not _DECODED_RIGHT.fullmatch(declared[1]) and not text.isascii():
        raise UsageError(f"{place} declares the encoding {declared[1]}. Save it as UTF-8, and declare that.")
    try:
        return ElementTree.fromstring(text, forbid_dtd=True)
    except DTDForbidden:
        raise UsageError(f"{place} has a DOCTYPE. Entities and external references are refused: remove it.") from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UsageError(f"{place} is not valid XML: {error}.") from None
