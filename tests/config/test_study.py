import shlex

import pytest

from fedlpl import InputError, Study, Sweep
from fedlpl.config.study import read_settings, salvage


def test_lists_take_commas_but_defenses_keep_theirs():
    study = Study(sensitive="sex, age>=45", defense="ldp:epsilon=1,clip=2")
    assert study.sensitive == ("sex", "age>=45")
    assert study.defense == ("ldp:epsilon=1,clip=2",)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"clients": 0}, "--clients is 0"),
        ({"clients": True}, "should be a number"),
        ({"rounds": 2.5}, "--rounds is 2.5"),
        ({"learning_rate": float("nan")}, "--learning-rate is nan"),
        ({"engine": "spark"}, "'ray' or 'local'"),
        ({"client": 3}, "did you mean 'clients'"),
        ({"defense": []}, "--defense"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(InputError, match=words):
        Study(**settings)


def test_a_study_is_immutable():
    with pytest.raises(ValueError, match="frozen"):
        Study().clients = 3


def test_salvage_keeps_the_sound_settings():
    study, problems = salvage({"clients": "many", "rounds": -1, "seed": "4"}, Study)
    assert (study.seed, study.clients, len(problems)) == (4, 10, 2)


def test_the_command_survives_a_shell():
    command = Study(sensitive=["age>=45", "a b"], seed=3, out="x").command()
    assert shlex.split(command)[2:] == ["--sensitive", "age>=45,a b", "--seed", "3"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_study_files_as_editors_save_them(tmp_path, encoding):
    file = tmp_path / "study.toml"
    file.write_bytes('batch-size = 8\r\nsensitive = ["sex"]\r\n'.encode(encoding))
    assert Study(**read_settings(file)) == Study(batch_size=8, sensitive="sex")


@pytest.mark.parametrize(
    ("text", "words"), [("clients: 3", "not valid TOML"), ("batch-size=1\nbatch_size=2", "twice")]
)
def test_bad_study_files(tmp_path, text, words):
    (tmp_path / "study.toml").write_text(text)
    with pytest.raises(InputError, match=words):
        read_settings(tmp_path / "study.toml")


def test_every_shipped_study_file_is_a_study(root):
    files = [*root.glob("strategies/*.toml"), *root.glob("attacks/*.toml")]
    files = [file for file in files if not file.name.startswith("bench_")]  # those are suites
    assert len(files) >= 3
    assert all(Sweep(**read_settings(file)) != Sweep() for file in files)


@pytest.mark.parametrize(
    "pasted",
    ["```toml\n{}```", "\n ~~~\r\n{}~~~\n\n", "````\n{}````\n", "\xa0\xa0rounds\xa0=\xa05\n{}"],
)
def test_a_pasted_study_file_is_read(tmp_path, pasted):
    (path := tmp_path / "s.toml").write_bytes(pasted.format('task = "y"\nclients = 4\n').encode())
    assert read_settings(path).items() >= {"task": "y", "clients": 4}.items()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("task = \u201cy\u201d", "curly quotes"),
        ("Try this:\n```\nclients = 4\n```", "Markdown fence"),
        ("\n```toml\nclients = 4\nrounds\n```", "line 4"),
    ],
)
def test_what_cannot_be_read_of_a_pasted_file_is_named(tmp_path, content, cause):
    (path := tmp_path / "s.toml").write_bytes(content.encode())
    with pytest.raises(InputError, match=cause):
        read_settings(path)
