"""The commands in the guides to own data and own models, each for a few rounds."""

import json
import re
import runpy
import shlex

import pytest

import fedlpl

SHORT = {"rounds": 1, "engine": "local", "defense": "none", "witness": "skip"}


@pytest.mark.parametrize(
    ("guide", "tasks", "printed"),
    [("own-data", [2, 4, 2], "identifier\n"), ("own-model", [2, 2], "<Sequential>\n")],
)
def test_the_guide(root, tmp_path, fedlpl_command, monkeypatch, capsys, guide, tasks, printed):
    page = (root / f"docs/{guide}.md").read_text()
    commands, program = re.findall(r"```(?:sh|python)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "strategies").symlink_to(root / "strategies")
    results = []
    for name, *words in map(shlex.split, commands.splitlines()):
        if name == "python":
            runpy.run_path(*words, run_name="__main__")
            continue
        if words[0] == "simulate":
            words += [f"--{flag}={value}" for flag, value in SHORT.items()]
            words += ["--model=mlp"] * ("photos" in words) + ["--clients=2"]
            words += ["--sensitive=none"] * ("activations" in words)
        done = fedlpl_command(*words, "--json")
        assert done.exit_code == 0, done.output
        results.append(json.loads(done.stdout))
    assert [len(result["data"]["classes"]) for result in results if "runs" in result] == tasks

    run, short = fedlpl.run, SHORT | {"defense": ("none",), "sensitive": ("none",)}
    monkeypatch.setattr(fedlpl, "run", lambda study: run(study.model_copy(update=short)))
    exec(program, {})
    assert capsys.readouterr().out == printed
