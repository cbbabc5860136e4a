"""Format benchmark results as Markdown and write them to the documentation."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
_SUMMARY_HEADER = "| Figure | Value | Basis | Part |\n| --- | --- | --- | --- |"


class Result(NamedTuple):
    """A benchmark's detailed Markdown (`cases`) and its summary rows `(figure, value, basis)`."""

    cases: str
    figures: list[tuple[str, str, str]]


def format_table(headings, rows):
    """Format a Markdown table. Integers get thousands separators; only the first column is left-aligned."""
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)]]
    lines += [[f"{cell:,}" if isinstance(cell, int) else cell for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def format_range(cells):
    """Return "MIN to MAX" for `cells`, which are numbers or numeric strings."""
    return f"{min(cells, key=float)} to {max(cells, key=float)}"


def _find_block(path, name):
    """Return the match whose group 1 is the text between `<!-- name -->` and `<!-- end -->` in `path`."""
    match = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", path.read_text(), re.DOTALL)
    assert match, f"{path} has no <!-- {name} --> block"
    return match


def _replace_block(path, name, text):
    match = _find_block(path, name)
    path.write_text(f"{match.string[: match.start(1)]}{text}\n{match.string[match.end(1) :]}")


def publish_result(benchmark, result, benchmarks, headlines, docs_directory=DOCS_DIRECTORY):
    """Write the `result` of `benchmark` to benchmarks.md, leaving other benchmarks' rows unchanged.

    The summary rows of the `headlines` benchmarks are also written to the README.
    """
    page = docs_directory / "benchmarks.md"
    _replace_block(page, benchmark, result.cases)
    heading = re.findall(r"(?m)^#+ (.*)", page.read_text()[: _find_block(page, benchmark).start()])[-1]
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    previous_rows = _find_block(page, "figures")[1].splitlines()
    rows = {name: [row for row in previous_rows if f"[`{name}`]" in row] for name in benchmarks}
    rows[benchmark] = [f"| {' | '.join(figure)} | [`{benchmark}`](#{anchor}) |" for figure in result.figures]
    _replace_block(
        page, "figures", "\n".join([_SUMMARY_HEADER, *(row for name in benchmarks for row in rows[name])])
    )
    readme_table = "\n".join([_SUMMARY_HEADER, *(row for name in headlines for row in rows[name])])
    _replace_block(
        docs_directory.parent / "README.md", "figures", readme_table.replace("](#", "](docs/benchmarks.md#")
    )
