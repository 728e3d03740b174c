"""XML that can name no other file, and cannot unfold."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from dlio.errors import UsageError


def parse_xml(data: bytes, place: str) -> Element:
    """Entities and external references can only be declared in a DOCTYPE, so the parser stops at one."""

    def refuse(*_: object) -> None:
        raise UsageError(f"{place} has a DOCTYPE. Entities and external references are refused: remove it.")

    tree = TreeBuilder()
    parser = expat.ParserCreate()
    parser.StartDoctypeDeclHandler = refuse
    parser.StartElementHandler = tree.start
    parser.EndElementHandler = tree.end
    parser.CharacterDataHandler = tree.data
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise UsageError(f"{place} is not valid XML: {error}.") from None
    return tree.close()
