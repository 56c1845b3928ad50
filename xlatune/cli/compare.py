"""`xlatune compare`."""

from collections.abc import Sequence

from xlatune.cli.evaluate import add_flags, show
from xlatune.cli.saved_run import SavedRunParser
from xlatune.evaluation import text
from xlatune.evaluation.request import FLAGS

SUMMARY = "Score several models on the same unseen examples."


def run(argv: Sequence[str]) -> int:
    add_flags(parser := SavedRunParser("xlatune compare", SUMMARY, FLAGS, takes_several=True))
    parser.add_argument("--output_dir", help="For the figures and the page. Unset: comparison, or a sweep's folder.")
    given = parser.read(argv)
    sources, changes, as_json, json_file = map(given.pop, ("source", "changes", "json", "json_file"))
    from xlatune.comparison.comparing import compare

    result = compare(sources, changes, given)
    show(result, text.comparison(result), as_json, json_file)
    return 0
