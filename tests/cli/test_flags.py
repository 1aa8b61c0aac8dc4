import pytest

from gemmsmith.cli.flags import Flag, counts


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("7", [7]),
        ("8, 2,8", [8, 2]),
        ("1:3", [1, 2, 3]),
        ("64:256:64", [64, 128, 192, 256]),
        ("1:10:4", [1, 5, 9]),
        ("3:24:x2", [3, 6, 12, 24]),
        ("5:5,10:999:x10", [5, 10, 100]),
    ],
)
def test_lists_and_ranges(text, values):
    assert Flag("m", counts, "1", "").parse(text) == values
