"""The app's settings, models and encoding. Run this file to encode tables for `fedlpl assess`."""

import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

HIDDEN = 100


def settings(file):
    """Return the table `deploy` of recommended.toml, with the study's `task` and `sensitive`."""
    if not Path(file).is_file():
        raise ValueError(f"there is no file {file!r}; set `recommended` to recommended.toml's path")
    study = tomllib.loads(Path(file).read_text())
    if "deploy" not in study:
        raise ValueError(f"{file} has no table [deploy]; give the file that fedlpl assess wrote")
    deploy = study["deploy"]
    sites = deploy.get("sites", 0)
    lacks = {
        "a defense but shared-dp-sgd": not deploy.get("secure-aggregation")
        or "site-noise-multiplier" not in deploy,
        "clipping by person": deploy.get("unit") != "record",
        "only some sites in a round": deploy.get("sites-per-round", sites) < sites,
        "an optimizer but SGD": deploy.get("optimizer", "sgd") not in ("sgd", "momentum"),
        "a model but linear or mlp": deploy.get("model") not in MODELS,
        "data but a table whose `task` is one column of classes": not (
            deploy.get("columns") and deploy.get("classes") and len(study.get("task", [])) == 1
        ),
    }
    if asked := [what for what, lacking in lacks.items() if lacking]:
        raise ValueError(
            f"{file} asks for {' and '.join(asked)}, which this example does not do; "
            "put the settings under [deploy] into an app of your own"
        )
    return deploy | {"task": study["task"][0], "sensitive": study.get("sensitive", [])}


def linear(input_shape, classes):
    model = nn.Linear(input_shape[0], classes)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model


def mlp(input_shape, classes):
    hidden = nn.Linear(input_shape[0], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(HIDDEN, classes))


MODELS = {"linear": linear, "mlp": mlp}


def model_of(deploy):
    width = sum(len(x["categories"]) if "categories" in x else 1 for x in deploy["columns"])
    return MODELS[deploy["model"]]((width,), len(deploy["classes"]))


def read(file):
    return pd.read_csv(file, dtype=str, skipinitialspace=True).fillna("")


def encode(table, deploy):
    """Return inputs and labels. Nothing is fitted here: a site's own scales would tell of it."""
    wanted = [deploy["task"], *(column["name"] for column in deploy["columns"])]
    if missing := [name for name in wanted if name not in table]:
        raise ValueError(f"a table lacks {', '.join(missing)}; name columns as [deploy] does")
    inputs = np.hstack([_features(table[column["name"]], column) for column in deploy["columns"]])
    labels = _places(table[deploy["task"]], deploy["classes"])
    if (labels < 0).any():
        raise ValueError(f"write each {deploy['task']} as one of {deploy['classes']}")
    return torch.tensor(inputs, dtype=torch.float32), torch.tensor(labels)


def _features(cells, column):
    if "categories" not in column:
        numbers = pd.to_numeric(cells, errors="coerce")
        standard = ((numbers - column["mean"]) / column["scale"]).fillna(0.0)
        return standard.clip(-column["limit"], column["limit"]).to_numpy()[:, None]
    places, count = _places(cells, column["categories"]), len(column["categories"])
    if column.get("pooled"):  # the last takes all that are not listed
        places = places % count
    return places[:, None] == np.arange(count)


def _places(cells, values):
    """Return each cell's place among the values, or -1."""
    place = {str(value).casefold().removesuffix(".0"): at for at, value in enumerate(values)}
    spelled = cells.str.strip().str.casefold().str.removesuffix(".0")
    return spelled.map(place).fillna(-1).to_numpy(np.int64)


def write_encoded(file, deploy, out):
    """Write the model's inputs, the label's number, and the sensitive columns as they are."""
    inputs, labels = encode(table := read(file), deploy)
    encoded = pd.DataFrame(inputs.numpy()).add_prefix("input_")
    encoded[deploy["task"]] = labels.numpy()
    secrets = table[[name for name in deploy["sensitive"] if name in table]]
    Path(out).mkdir(parents=True, exist_ok=True)
    encoded.join(secrets).to_csv(Path(out, Path(file).name), index=False)


if __name__ == "__main__":
    recommended, *files, out = sys.argv[1:]
    for file in files:
        write_encoded(file, settings(recommended), out)
