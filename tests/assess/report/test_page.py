import re
from html.parser import HTMLParser

import pytest

from clinfer import readable
from clinfer.assess import report
from tests.assess.report.browser import sideways_overflow

NAME = '</svg><script>alert("x")</script> $\\frac{$ & <b>_名前'


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


def every_block(text):
    return [
        report.Heading(text),
        report.Paragraph(text),
        report.Code(text),
        report.Note(text, "bad", title=text),
        report.Figures([report.Figure(text, text, text)]),
        report.Table([text, ">" + text], [[text, report.Badge(text)]], caption=text),
        report.Chart(
            text,
            text,
            text,
            [report.Series(text, [1, 2], [3, 4], low=[2, 3], high=[4, 5])],
            [report.Rule(text, 3)],
            log_y=True,
        ),
        report.Bars(text, [text], {text: [1.0], "other": [None]}, text),
    ]


def test_names_stay_text_in_every_block():
    name = NAME[:48]
    page = Parsed(report.render_page(name, every_block(name), subtitle=name))
    plain = Parsed(report.render_page("plain", every_block("plain"), subtitle="plain"))
    assert page.tags == plain.tags
    assert page.texts.count(name) == plain.texts.count("plain") > 20


def test_the_page_loads_nothing():
    page = Parsed(report.render_page("title", every_block("text")))
    assert "svg" in page.tags
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert all(value.startswith("#") for key, value in page.attributes if key.endswith(("href", "src")))


def test_long_names_and_wide_tables_never_scroll_sideways(tmp_path):
    name = "a_name_with_nowhere_to_break" * 6
    wide = report.Table(["name", *[">a figure"] * 8], [[name, *["$1,234,567 (e)"] * 8]])
    assert (
        sideways_overflow(
            report.render_page(name, [*every_block(name)[:5], wide, *every_block("text")]), tmp_path
        )
        == []
    )


def test_on_one_page_each_label_has_a_colour_of_its_own():
    names = [f"side {number}" for number in range(12)]
    charts = [report.Bars("", [""], {name: [1.0] for name in some}) for some in (names, names[::-1])]
    first, second = (
        list(dict.fromkeys(re.findall(r'clip-path="[^"]*" style="fill: (#\w+)', drawing)))
        for drawing in report.render_page("", charts).split("<svg")[1:]
    )
    assert len(first) == len(names) and first == second[::-1]


def test_control_characters_are_spelled_out():
    assert "a\\u202eb\\x00" in report.render_page("title", [report.Paragraph("a\u202eb\x00")])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (readable.significant(12345.6), "12,346"),
        (readable.significant(0.000012345), "0.0000123"),
        (readable.duration(0.0123), "12.3 ms"),
        (readable.duration(4e-6), "4.00 µs"),
        (readable.money(-12.5), "−$12.50"),
        (readable.percent(None), "–"),
    ],
)
def test_numbers_read_plainly(text, expected):
    assert text == expected
