import sys

import pytest

from stoker.errors import add_note


@pytest.mark.parametrize("clause", ["", " from None", " from earlier"])
def test_python_prints_a_note_once(clause, capsys):
    with pytest.raises(KeyError) as caught:
        exec(f"try: 1 / 0\nexcept Exception as earlier: raise KeyError(1){clause}")
    cause = caught.value.__cause__
    for _ in range(2):
        add_note(caught.value, "In sample " + str(137))
    sys.__excepthook__(KeyError, caught.value, None)
    printed = capsys.readouterr().err
    assert printed.count("In sample 137") == 1
    assert ("ZeroDivisionError" in printed) == (clause != " from None")
    assert (caught.value.args, caught.value.__cause__) == ((1,), cause)
