"""Reads XML that can refer to no other file and expand no entity."""

from xml.etree.ElementTree import Element

from defusedxml import DTDForbidden, ElementTree

from dlio.errors import UsageError


def parse_xml(data: bytes, place: str) -> Element:
    """Return the root element. `place` names the file in messages."""
    try:
        return ElementTree.fromstring(data, forbid_dtd=True)
    except DTDForbidden:
        raise UsageError(f"{place} has a DOCTYPE. Entities and external references are refused: remove it.") from None
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UsageError(f"{place} is not valid XML: {error}.") from None
