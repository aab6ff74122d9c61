"""What is printed fits a narrow terminal, and commands can still be copied."""

from io import StringIO

import pytest
from rich.console import Console

from fugas_app import terminal


@pytest.fixture
def screen(monkeypatch):
    console = Console(
        file=StringIO(), force_terminal=True, width=40, soft_wrap=True, color_system=None
    )
    monkeypatch.setattr(terminal, "console", console)
    return console.file


def test_lines_break_between_words_and_never_within_a_command(screen):
    sentence, step = "many words " * 9 + "end", "Next: fugas forget " + "--client=a " * 5 + "--x"
    terminal.say(f"{sentence}\n{step}")
    *lines, last = screen.getvalue().splitlines()
    assert (" ".join(lines), last) == (sentence, step)
    assert max(map(len, lines)) <= 40


@pytest.mark.usefixtures("screen")
def test_a_table_drops_only_as_many_optional_columns_as_it_must():
    cells = [["A", "B", "C", "D"], ["x" * 11] * 4]
    assert terminal.show_table(cells, optional=["C", "B"]) == ["A", "B", "D"]
