"""Check an evidence pack: its checksums, and every figure and page, recomputed from its records."""

import argparse

from trilemma.cli.output import print_document
from trilemma.cli.parser import add_json, typed
from trilemma.jobs.values import parse_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pack", type=typed(parse_path), metavar="PACK", help="a folder that `report --evidence` wrote")
    parser.add_argument("--digest", metavar="SHA256", help="the digest that its maker gave you")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    from rich.text import Text

    from trilemma.jobs.verification import verify_pack
    from trilemma.report.columns import Piece, aside, labelled, listed, paragraphs
    from trilemma.units import counted

    found = verify_pack(options.pack, options.digest)

    def view() -> list[Piece]:
        recomputed = listed("Its records give", found.verdicts)
        if found.problems:
            return paragraphs([[Text("NOT VERIFIED", "bold red")], listed("Problems", found.problems), recomputed])
        word = ("VERIFIED", "bold green") if found.verified else ("PARTLY VERIFIED", "bold yellow")
        rest = "the records give the same figures and pages" if found.verified else "its pages could not be recomputed"
        top = Text.assemble(word, f"  {counted(found.files, 'file')} match their checksums, and {rest}")
        limit = aside("That says nothing of who measured it, or of compliance.")
        digest = labelled([("Digest", found.digest or "")])
        return paragraphs([[top, limit], recomputed, digest, listed("It lacks", found.missing)])

    return print_document(found, view, as_json=options.json)
