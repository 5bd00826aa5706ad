import pytest

from stoker.readers.locations import as_list


def test_a_blank_entry_does_not_stand_for_the_working_folder():
    assert as_list(["/data/a.mp4", "", " \n"]) == ["/data/a.mp4"]
    with pytest.raises(ValueError, match="empty"):
        as_list([""])
