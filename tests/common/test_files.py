import random

import pytest

from fedlpl.common.files import decode, read_text

TEXT = "Köln – 5 €\nŒuvre\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_text(tmp_path, encoding, ending):
    (tmp_path / "a").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "a") == TEXT


def test_an_encoding_is_never_guessed():
    raw = ("Съешь же ещё этих мягких французских булок. " * 20).encode("cp1251")
    assert decode(raw)[0] == raw.decode("cp1252")
    assert decode(raw, "cp1251")[0].startswith("Съешь")
    assert decode(b"<?xml encoding='koi8-r'?>\xe9\x80")[0].endswith("é€")
    assert decode(b"\x81\xe9")[0] == "\x81é"  # Windows-1252 has no letter for the first
    assert decode(raw, "utf-8") == ("", "")


def test_valid_utf_8_wins_however_little_it_looks_like_a_language():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices('Ã©Â§±µ€ÄÖ中;,|"\t\x01aA1', k=rng.randint(1, 900)))
        assert decode(text.encode())[0] == text


def test_an_empty_file_is_read_in_silence(caplog):
    assert (decode(b"")[0], decode(b"\xef\xbb\xbf")[0], caplog.text) == ("", "", "")
