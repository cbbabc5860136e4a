"""A self-contained HTML page that works offline. All text is escaped, except the argument of `add_html`."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from numbers import Integral, Real
from typing import TYPE_CHECKING, Self

from gatefit.support.identifiers import replace_unprintable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The page runs no script and fetches no resource, even if a name in it contains markup.
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
# Each rule is scoped to the page's root element, so that it does not restyle a notebook.
_STYLE = """
.gatefit{font:15px/1.45 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:960px;margin:auto;
padding:4px 16px 24px;overflow-wrap:anywhere}
.gatefit h1{font-size:26px;margin:20px 0 8px}
.gatefit h2{font-size:19px;margin:32px 0 8px;padding-bottom:4px;border-bottom:1px solid #d5dae1}
.gatefit h3{font-size:16px;margin:20px 0 6px}
.gatefit .wide{overflow-x:auto;margin:10px 0}
.gatefit table{border-collapse:collapse;font-variant-numeric:tabular-nums;font-size:14px;color:inherit}
.gatefit th,.gatefit td{text-align:left;vertical-align:top;padding:3px 16px 3px 0;overflow-wrap:break-word;
border-bottom:1px solid #e8ebef}
.gatefit th{white-space:nowrap}
.gatefit .number{text-align:right}
.gatefit figure{margin:14px 0}
.gatefit figcaption{color:#566070;font-size:13px}
.gatefit img{max-width:100%}
.gatefit svg{font:12px system-ui,sans-serif;display:block}
"""


def escape_text(text: object) -> str:
    """Escape `text` for use in an HTML element or attribute."""
    return escape(replace_unprintable(text))


def _format_cell(value: object) -> str:
    if isinstance(value, Real) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, Integral) else f"{value:.4g}"
    return "" if value is None else escape_text(value)


def _is_numeric(cell: str) -> bool:
    return not cell or cell.lstrip("-+−")[:1].isdigit()


class Page:
    """An HTML page builder. Each method appends content and returns the page. `str(page)` is the
    whole file.
    """

    def __init__(self, title: str) -> None:
        self._title, self._fragments = escape_text(title), list[str]()

    def add_html(self, markup: str) -> Self:
        """Append `markup` unescaped. Pass any text in it through `escape_text`."""
        self._fragments.append(markup)
        return self

    def add_heading(self, text: str, level: int = 2) -> Self:
        return self.add_html(f"<h{level:d}>{escape_text(text)}</h{level:d}>")

    def add_paragraph(self, text: str) -> Self:
        return self.add_html(f"<p>{escape_text(text)}</p>")

    def add_table(self, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Self:
        """Append a table. Floats have four significant digits, None is blank, and numeric columns are
        right-aligned.
        """
        cells = [[_format_cell(value) for value in row] for row in rows]
        numeric_columns = {index for index, column in enumerate(zip(*cells)) if all(map(_is_numeric, column))}

        def format_row(tag: str, row: Iterable[str]) -> str:
            start_tags = (f"<{tag}>", f'<{tag} class="number">')
            return "".join(
                f"{start_tags[index in numeric_columns]}{cell}</{tag}>" for index, cell in enumerate(row)
            )

        return self._add_rows(
            [format_row("th", map(escape_text, headings)), *(format_row("td", row) for row in cells)]
        )

    def add_key_values(self, rows: Iterable[tuple[str, object]]) -> Self:
        """Append a table with a label and its value in each row."""
        return self._add_rows(
            f"<th>{escape_text(label)}</th><td>{_format_cell(value)}</td>" for label, value in rows
        )

    def _add_rows(self, rows: Iterable[str]) -> Self:
        body = "\n".join(f"<tr>{row}</tr>" for row in rows)
        return self.add_html(f'<div class="wide"><table>\n{body}\n</table></div>')

    def add_image(self, markup: str, caption: str = "") -> Self:
        """Append an unescaped `svg` or `img` element with `caption`."""
        return self.add_html(
            f'<figure><div class="wide">{markup}</div>'
            f"<figcaption>{escape_text(caption)}</figcaption></figure>"
        )

    def add_figure(self, figure: Figure, caption: str = "") -> Self:
        """Append a Matplotlib figure as an embedded PNG image."""
        png_buffer, width = io.BytesIO(), round(100 * figure.get_figwidth())
        figure.savefig(png_buffer, format="png", dpi=150, bbox_inches="tight", metadata={"Software": None})
        source = f"data:image/png;base64,{base64.b64encode(png_buffer.getvalue()).decode()}"
        return self.add_image(f'<img src="{source}" width="{width}" alt="{escape_text(caption)}">', caption)

    def _repr_html_(self) -> str:
        body = "\n".join(self._fragments)
        return f'<div class="gatefit"><style>{_STYLE}</style>\n<h1>{self._title}</h1>\n{body}\n</div>'

    def __str__(self) -> str:
        return (
            '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
            '<meta name="viewport" content="width=device-width,initial-scale=1">\n'
            f"<title>{self._title}</title></head>\n<body>{self._repr_html_()}</body></html>\n"
        )
