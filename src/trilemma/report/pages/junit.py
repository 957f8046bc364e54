"""A page as JUnit XML: a test case for each target or figure. A miss fails, and an undecided one is skipped."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from trilemma.report.pages.page import Light, Page
from trilemma.text import printable


def as_junit(page: Page) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=printable(f"trilemma {page.kind.lower()}: {page.subject}"))
    whole = SubElement(suite, "testcase", classname="trilemma", name="has a result")
    if page.broken:
        SubElement(whole, "error", message=printable(page.broken))
    for tile in (own for own in page.tiles if own.judged):
        case = SubElement(suite, "testcase", classname=f"trilemma.{tile.row.lower()}", name=printable(tile.name))
        declared = f"declared: {tile.declared}" * bool(tile.declared)
        said = printable(
            "; ".join(filter(None, (f"{tile.word}: {tile.value}", tile.against, tile.span, tile.note, declared)))
        )
        if tile.light is Light.RED:
            SubElement(case, "failure", message=said).text = printable(tile.next_step or said)
        elif tile.undecided:
            SubElement(case, "skipped", message=said)
        else:
            SubElement(case, "system-out").text = said
    notes = filter(None, (page.sentence, page.banner, *(f"warning: {own.message}" for own in page.warnings)))
    SubElement(suite, "system-out").text = "\n".join(map(printable, notes))
    counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'
