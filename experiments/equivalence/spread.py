"""Runs the cases that run.py compares, in one process and an empty working folder.

They use only the public surface of fedlpl, so that they run on any version. Each case has a cache
and an output folder of its own, so it gives the same outputs alone as among the rest.
"""

import hashlib
import io
import json
import logging
import os
import random
import re
import runpy
import shlex
import shutil
import sys
import time
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

CASES = {}
UNSTABLE = {"version", "seconds", "updates_per_second"}

SMALL = "--engine local --clients 4 --batch-size 16"
PEOPLE = "--data people.csv --task default"
TABLE = f"{PEOPLE} {SMALL} --rounds 12"
SEX = f"{TABLE} --sensitive sex"
PHOTOS = "--data photos --task shape --sensitive ink --engine local --clients 2"
BENCH = f"bench {PEOPLE} --engine local --clients 3 --trials 2 --batch-size 4"
APP = "attack out/trace --model own.py:Net --data own.py:records --sensitive night"

OWN_CODE = """
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from fedlpl import CustomAttack, CustomDefense


class Jitter(CustomDefense):
    epsilon: float = 1.0
    scale: float = 0.01

    def protect(self, messages, generator):
        noise = torch.randn(messages.shape, generator=generator)
        return messages.clamp(-0.1, 0.1) + self.scale * noise


class Stopping(Jitter):
    def protect(self, messages, generator):
        # It waits for a checkpoint, since a count of calls would depend on fedlpl's inside.
        if os.environ.get("STOP_AT_CHECKPOINT"):
            if any(Path("out/run/checkpoints").glob("[!.]*.safetensors")):
                raise OSError("stopped")
            time.sleep(0.04)
        return super().protect(messages, generator)


class Nearby(CustomAttack):
    spread: float = 0.1

    def recover(self, view):
        rows = [int((view.own_labels == label).nonzero()[0]) for label in view.labels()]
        weights = sum(part.detach().norm() for part in view.model.parameters())
        size = view.defended(view.message[None]).norm() / weights
        noise = torch.randn(view.records, view.own_inputs.shape[1], generator=view.generator)
        return view.own_inputs[rows] + (self.spread + size) * noise


class Residual(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.embed = nn.Linear(features, 16)
        self.block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(16, classes)

    def forward(self, x):
        x = self.embed(x)
        return self.head(x + self.block(x))


def Net():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))


def records(count=800, share=0.35, seed=999):
    rng = np.random.default_rng(seed)
    night, x = rng.random(count) < share, rng.normal(size=(count, 6)).astype("f")
    x[:, :2] += 1.5 * night[:, None]
    sold = (x[:, 4] + x[:, 5] + rng.normal(size=count) / 2 > 0).astype(int)
    table = pd.DataFrame({"night": np.where(night, "yes", "no"), "sold": sold})
    return torch.tensor(x), torch.tensor(sold), table


def train(model, inputs, labels):
    step = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in torch.randperm(len(labels)).split(32):
        step.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        step.step()
"""


def make_inputs():
    import numpy as np
    import pandas as pd
    from PIL import Image

    rng, rows = np.random.default_rng(0), 1500
    female, age = rng.random(rows) < 0.4, rng.integers(18, 80, rows)
    income = rng.normal(40 + age / 4 - 6 * female, 8).round(1)
    columns = {
        "customer_id": np.arange(rows) + 1000,
        "household": [f"h{each}" for each in rng.integers(0, 500, rows)],
        "sex": np.where(female, "F", "M"),
        "age": age,
        "region": rng.choice(["north", "south", "east", "west"], rows, p=[0.4, 0.3, 0.2, 0.1]),
        "income": income,
        "debt": np.where(rng.random(rows) < 0.03, np.nan, rng.gamma(2, 3, rows).round(2)),
        "rare": np.where(np.arange(rows) < 3, "yes", "no"),
        "default": np.where(income + rng.normal(0, 5, rows) < 46, "yes", "no"),
    }
    pd.DataFrame(columns).drop(columns="household").to_csv("people.csv", index=False)
    pd.DataFrame(columns).to_csv("homes.csv", index=False, sep=";", decimal=",")

    Path("photos").mkdir()
    labels = ["file,shape,ink"]
    for number in range(400):
        shape, ink = rng.choice(["bar", "post"]), rng.choice(["red", "blue"])
        pixels, at = rng.integers(0, 90, (24, 24, 3), dtype=np.uint8), rng.integers(2, 18)
        turned = pixels if shape == "bar" else pixels.swapaxes(0, 1)
        turned[at : at + 4, :, 0 if ink == "red" else 2] = 230
        Image.fromarray(pixels).save(f"photos/{number}.png")
        labels.append(f"{number}.png,{shape},{ink}")
    Path("photos/labels.csv").write_text("\n".join(labels))

    channel = {
        "joint": [[0.45, 0.05], [0.12, 0.18], [0.02, 0.18]],
        "channel": [[0.8, 0.2], [0.4, 0.6], [0.1, 0.9]],
        "attribute": ["young", "middle-aged", "old"],
    }
    Path("channel.json").write_text(json.dumps(channel))
    Path("study.toml").write_text('sensitive = ["sex", "age>=45"]\ndefense = "none"\nseed = 3')
    Path("own.py").write_text(OWN_CODE)


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def stable(value):
    """Returns a JSON value less its times, speeds and versions."""
    if isinstance(value, dict):
        return {key: "…" if key in UNSTABLE else stable(each) for key, each in value.items()}
    return [stable(each) for each in value] if isinstance(value, list) else value


def page(html):
    """Returns a report less its version, with a digest for each figure."""
    html = re.sub(r"(?<=base64,)[\w+/=]+", lambda found: digest(found[0].encode()), html)
    return re.sub(r"(<footer>(Made by )?fedlpl) [\w.+]+", r"\1", html)


class Case:
    """Collects the outputs of a case's steps, and the faults that make it useless."""

    def __init__(self):
        self.steps, self.faults = {}, []

    def command(self, line, step="run", status=0):
        """Runs a command, which should end in `status`, and keeps all that it prints and saves."""
        from fedlpl.cli import main

        words, out, err, ended = shlex.split(line), io.StringIO(), io.StringIO(), 0
        folder = Path("out", step)
        if words[0] in ("simulate", "compare", "bench", "attack", "reproduce"):
            words[1:1] = ["--out", str(folder)]
        with (
            mock.patch.object(sys, "argv", ["fedlpl", *words]),
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as stop:
                ended = stop.code or 0
        # Lines of progress depend on which thread gets there first.
        notes = re.sub(r"(?m)^ *\d+% .*\n", "", err.getvalue())
        kept = self.steps[step] = {"status": ended, "stderr": notes}
        if (result := folder / "result.json").exists():
            kept["result"] = stable(json.loads(result.read_text()))
        printed = out.getvalue()
        kept["stdout"] = stable(json.loads(printed)) if printed and "--json" in words else printed
        if (report := folder / "report.html").exists():
            kept["report"] = page(report.read_text())
        if status is not None and ended != status:
            self.faults.append(f"{step}: exit status {ended}, not {status}: {notes[-600:]}")
        return kept

    def study(self, line, step="run", **objects):
        """Runs simulate's flags through `fedlpl.run`, which spares the time of drawing a report."""
        import fedlpl

        settings, words = {"defense": []}, shlex.split(line)
        for flag, value in zip(words[::2], words[1::2], strict=True):
            key = flag[2:].replace("-", "_")
            settings[key] = [*settings[key], value] if key == "defense" else value
        settings["defense"] = settings["defense"] or "none"
        result = fedlpl.run(fedlpl.Study(**settings | objects))
        self.steps[step] = {"result": stable(json.loads(result.to_json()))}
        if not all(run.leakage or run.rankings for run in result.runs):
            self.faults.append(f"{step}: a run scored no secret")

    def arrays(self, folder):
        """Keeps a digest of every array in a trace, whose format is public."""
        from safetensors.numpy import load_file

        self.steps["trace"] = {
            str(file.relative_to(folder)): {
                name: f"{array.dtype} {array.shape} {digest(array.tobytes())}"
                for name, array in sorted(load_file(file).items())
            }
            for file in sorted(Path(folder).rglob("*.safetensors"))
        }


def case(function):
    CASES[function.__name__.replace("_", "-")] = function


def command(name, line, status=0):
    CASES[name] = lambda each: each.command(line, status=status)


def study(name, line):
    CASES[name] = lambda each: each.study(line)


def defenses(specs):
    return " ".join(f"--defense {spec}" for spec in specs.split())


def attacks(specs):
    return " ".join(f"--attack {spec}" for spec in specs.split())


ACTIVATIONS = f"{SEX} --share activations --witness skip"
SPLIT = f"{ACTIVATIONS} --setting split --rounds 20"
UPDATES = f"{SEX} --share updates --local-steps 2 --rounds 8"

command("game-planted", f"simulate {TABLE} --study study.toml --rounds 20")
study("game-planted-share", f"{SEX} --game planted:0.25 --learning-rate 0.1")
study("game-natural", f"{SEX} --game natural")
command(
    "game-holders",
    f"simulate {SEX} --game holders --partition by:region --sensitive region --defense none",
)
study("game-span", f"{SEX} --span 2 --rounds 20")
command("game-window", f"simulate {SEX} --window 6-12 --rounds 18 --defense none")
study("game-active", f"{SEX} --active 0.7")
study("game-participant", f"{SEX} --observer participant --rounds 30")
study("game-record", f"{SEX} --game record --witness skip")
study("game-forest", f"{ACTIVATIONS} --attacker forest --layer fc1")
command(
    "game-witness",
    f"simulate {TABLE} --share activations --sensitive sex,region,rare --drop sex --defense none",
)
command("game-max-gain", f"simulate {SEX} --defense none --max-gain 0.01 --json", status=3)

command("defense-defaults", f"simulate {SEX}")
study("defense-dp-sgd-epsilon", f"{SEX} --defense dp-sgd:epsilon=4")
study("defense-pure-ldp", f"{SEX} {defenses('privunit:epsilon=16 rr:epsilon=16')}")
study("defense-server", f"{SEX} --rounds 24 {defenses('central-dp secagg')}")
study("defense-censoring", f"{SEX} {defenses('maxent:hide=sex focal:hide=region ceb')}")
study("defense-heuristics", f"{SEX} {defenses('dropout+topk qsgd noise')}")
study("defense-chain", f"{SEX} --defense grad:hide=sex+dp-sgd:noise=0.5+sign")
study("defense-plug-in", f"{SEX} --defense own.py:Jitter:scale=0.02")

study("share-updates", f"{UPDATES} {defenses('none dp-sgd:noise=0.7 ml-arl:hide=sex+ldp')}")
study(
    "share-inference",
    f"{ACTIVATIONS} --defense laplace:epsilon=200 "
    + defenses("leace:hide=sex ceb focal:hide=region,similar=2"),
)
study("share-split", f"{SPLIT} {defenses('none maxent:hide=sex+duchi')}")

study("clients-sampled", f"{SEX} --clients 6 --clients-per-round 4 --drop-out 0.2 --defense dp-sgd")
study("clients-dirichlet", f"{SEX} --partition dirichlet:1")

study("data-group", f"{SEX} --data homes.csv --group household --task income --bins 3")
study("data-adult", f"{SMALL} --rounds 10 --sensitive race")
study("data-images", f"{PHOTOS} --image-size 8 --rounds 20 --batch-size 8")
study("data-images-cnn256", f"{PHOTOS} --rounds 3 --batch-size 8 --share activations")

study("model-own", f"{SEX} --model own.py:Residual {defenses('none dp-sgd')}")
study("model-tabnet", f"{ACTIVATIONS} --model tabnet --rounds 3")


@case
def model_objects(each):
    import pandas as pd
    import torch

    torch.manual_seed(0)
    layers = torch.nn.LazyLinear(8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
    each.study(ACTIVATIONS, model=torch.nn.Sequential(*layers), data=pd.read_csv("people.csv"))


@case
def model_reused(each):
    each.study(f"{ACTIVATIONS} --attacker forest", "first", reuse_model=True)
    each.study(f"{ACTIVATIONS} --attacker forest --layer fc1", "second", reuse_model=True)
    each.steps["cached"] = any(path.is_file() for path in Path("cache").rglob("*"))


SEARCHES = "dlg:steps=8,restarts=1 idlg:steps=8,restarts=2 inverting-gradients:steps=10"
PLUS = "tableak-plus:steps=10,restarts=2"
TABLE_SEARCHES = f"cosine:steps=10 tableak:steps=10,restarts=3 {PLUS}"
READINGS = "labels analytic membership imprint:bins=32 trap-weights own.py:Nearby"

command("bench-table", f"{BENCH} {attacks(f'{SEARCHES} {TABLE_SEARCHES} {READINGS}')}")
command("bench-property", f"{BENCH} --attack property --sensitive sex --batch-size 16")
command(
    "bench-defended",
    f"{BENCH} --rounds 5 {attacks(f'{PLUS} labels')} {defenses('secagg dp-sgd topk')}",
)
command("bench-updates", f"{BENCH} --share updates --local-steps 2 {attacks(f'{PLUS} analytic')}")
command("bench-activations", f"{BENCH} --rounds 0,5 --attack decoder:steps=20 --no-examples")
command(
    "bench-split",
    f"{BENCH} --share activations --setting split --rounds 5 --defense noise "
    f"{attacks('decoder:steps=20 analytic')}",
)
command(
    "bench-images",
    f"bench {PHOTOS} --trials 2 {attacks('inverting-gradients:steps=4 tableak imprint:bins=8')}",
)


@case
def compare(each):
    line = f"compare {SEX} --seeds 2 --max-gain 0.9 --learning-rate 0.1 --defense ldp:epsilon=2/200"
    each.command(line)
    each.command(f"{line} --json", "again")


command("compare-tuned", f"compare {ACTIVATIONS} --seeds 1 --defense maxent:hide=sex,weight=0.5")


def replayed(each, line):
    each.command(f"simulate {line} --keep-trace")
    each.arrays("out/run/trace")
    each.command("attack out/run", "replay")


@case
def trace_gradients(each):
    replayed(each, f"{SEX} --rounds 14 --defense dp-sgd")
    # As a kill leaves it.
    for pattern in ("end.safetensors", "round-0000013.*", "round-0000014.*"):
        for file in Path("out/run/trace").rglob(pattern):
            file.unlink()
    each.command("attack out/run", "cut-short")
    next(Path("out/run/trace/server").rglob("round-0000002.*")).write_bytes(b"harmed")
    each.command("attack out/run", "harmed", status=2)


CASES["trace-record"] = lambda each: replayed(each, f"{ACTIVATIONS} --defense leace:hide=sex")
CASES["trace-split"] = lambda each: replayed(each, f"{SPLIT} --defense none")


def record_app(on_server, by_round=False):
    """Records two rounds of a stock Flower app to out/trace, and writes out/truth.csv."""
    import pandas as pd
    import torch
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.supercore.run import Run
    from flwr.supercore.task_identity import TaskIdentity

    from fedlpl.flower import Recording, RecordingMod

    own, truth = runpy.run_path("own.py"), {}
    app = ClientApp(mods=[] if on_server else [RecordingMod("out/trace")])

    @app.train()
    def answer(message, context):
        client, model = context.node_config["partition-id"], own["Net"]()
        number = message.content["config"]["server-round"]
        turn = number * by_round
        x, y, table = own["records"](64, 0.1 + 0.5 * ((client + turn) % 2), 100 * turn + client)
        truth[turn, client] = table.assign(client=client, **({"round": number} if turn else {}))
        model.load_state_dict(message.content["arrays"].to_torch_state_dict())
        torch.manual_seed(100 * number + client)
        own["train"](model, x, y)
        metrics = MetricRecord({"num-examples": len(y), "partition-id": client})
        content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
        return Message(content, reply_to=message)

    class Grid:
        run = Run.create_empty(7)

        def get_node_ids(self):
            return list(range(1000, 1012))

        def send_and_receive(self, messages, *, timeout=None):
            asked = sorted((message.metadata.dst_node_id, message) for message in messages)
            return [
                app(message, Context(7, node, {"partition-id": node - 1000}, RecordDict(), {}))
                for node, message in asked
            ]

    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 7, 1
    random.seed(0)
    torch.manual_seed(0)
    strategy = FedAvg(fraction_evaluate=0.0)
    strategy = Recording(strategy, "out/trace") if on_server else strategy
    strategy.start(Grid(), ArrayRecord(own["Net"]().state_dict()), num_rounds=2)
    pd.concat(truth.values()).to_csv("out/truth.csv", index=False)


@case
def app_server(each):
    record_app(on_server=True)
    each.arrays("out/trace")
    each.command(f"{APP} --truth out/truth.csv --task sold", "truth")
    each.command(f"{APP} --train own.py:train", "no-truth")
    each.command("attack out/trace", "no-model", status=2)


@case
def app_mod_by_round(each):
    record_app(on_server=False, by_round=True)
    each.arrays("out/trace")
    each.command(f"{APP} --truth out/truth.csv --task sold")


@case
def resumed(each):
    line = f"simulate {SEX} --rounds 30 --defense maxent:hide=sex+dp-sgd+own.py:Stopping"
    with mock.patch.dict(os.environ, STOP_AT_CHECKPOINT="1"):
        each.command(line, status=None)  # the round at which it stops depends on the clock
    each.steps["changed"] = each.command(f"{line} --resume --seed 1", status=2)
    if "going on from" not in each.command(f"{line} --resume")["stderr"]:
        each.faults.append("the run did not go on from a checkpoint")


@case
def audit(each):
    each.command("audit --defense rr:epsilon=1 --trials 500 --size 8", "pure")
    each.command("audit --defense ldp:epsilon=8 --trials 300 --size 8 --json", "gaussian")
    each.command("audit --defense dp-sgd --trials 100 --json", "dp-sgd")
    each.command("audit --defense central-dp --trials 100 --json", "central")
    each.command("audit --defense own.py:Jitter --trials 300 --size 8", "violated", status=3)


@case
def bound(each):
    line = "bound channel.json --worst-attribute --gamma 0.5"
    each.command(line, "text")
    each.command(f"{line} --order 1 --json", "json")


@case
def data_show(each):
    each.command("data show homes.csv --kinds age=category", "text")
    each.command("data show people.csv --json", "json")
    each.command("data show photos", "images")


command("reproduce", "reproduce feasible-region --quick")
study("engine-ray", f"{SEX} --engine ray --workers 1 --defense maxent:hide=sex+dp-sgd")
command("diverged", f"simulate {SEX} --defense none --learning-rate 1e6 --rounds 30", status=1)

BAD_INPUTS = {
    "several": "simulate --clients 0 --rounds many --share everything",
    "flag": "simulate --client 3",
    "defense-name": "simulate --defense dpsgd",
    "defense-key": f"simulate {SEX} --defense topk:kep=0.1 --defense ldp:epsilon=-1",
    "defense-both": f"simulate {SEX} --defense dp-sgd:noise=1,epsilon=1",
    "defense-share": f"simulate {SEX} --defense leace:hide=sex",
    "defense-split": f"simulate {SPLIT} --defense dp-sgd --defense secagg",
    "defense-hide": f"simulate {SEX} --defense maxent:hide=sx",
    "defense-file": f"simulate {SEX} --defense own.py:Missing",
    "chain": f"simulate {SEX} {defenses('ldp+dp-sgd ldp+rr secagg+central-dp')}",
    "secret-name": f"simulate {TABLE} --sensitive sexx,region=nowhere",
    "secret-scarce": f"simulate {TABLE} --sensitive rare",
    "task": f"simulate {SEX} --task defualt",
    "file": "simulate --data missing.csv --task default --sensitive sex",
    "game-name": f"simulate {SEX} --game plantd",
    "game-share": f"simulate {SEX} --game planted:2",
    "game-activations": f"simulate {ACTIVATIONS} --game natural --span 2 --active 0.5",
    "game-updates": f"simulate {UPDATES} --game record",
    "forest": f"simulate {SEX} --attacker forest --setting split --reuse-model",
    "window": f"simulate {SEX} --window 50-60",
    "span-sampled": f"simulate {SEX} --span 2 --clients-per-round 2",
    "sampled": f"simulate {SEX} --clients-per-round 9",
    "partition": f"simulate {SEX} --partition by:nothing",
    "clients": f"simulate {SEX} --clients 900",
    "model": f"simulate {SEX} --model cnn256",
    "layer": f"simulate {ACTIVATIONS} --layer fc9",
    "study-file": "simulate --study missing.toml",
    "compare": f"compare {SEX} --seeds 0 --keep-trace",
    "bench-flag": f"{BENCH} --attack labels --span 2 --max-gain 1",
    "bench-attack": f"{BENCH} --attack tablek --attack dlg:step=3",
    "bench-nothing": f"{BENCH} --attack decoder --share gradients",
    "attack": "attack photos",
    "audit": "audit --defense topk",
    "bound": "bound study.toml",
    "data": "data show adult",
    "reproduce": "reproduce figure-1",
}


@case
def bad_inputs(each):
    for name, line in BAD_INPUTS.items():
        each.command(line, name, status=2)


def main(tree, store, *names):
    warnings.simplefilter("ignore")  # they name internal files, and show only once in a process
    # Otherwise Opacus's import ties logged notes to the standard error of whichever case is first.
    logging.getLogger().addHandler(logging.lastResort)
    make_inputs()
    work = Path.cwd()
    os.environ["FEDLPL_CACHE_DIR"] = str(work / "cache")
    for name in names:
        for folder in ("cache", "out"):
            shutil.rmtree(folder, ignore_errors=True)
        each, started = Case(), time.perf_counter()
        try:
            CASES[name](each)
        except Exception:
            each.faults.append(traceback.format_exc(limit=-4))
        # An editable install would quietly supply a module that the tree lacks.
        for module, loaded in list(sys.modules.items()):
            file = module.partition(".")[0] == "fedlpl" and getattr(loaded, "__file__", None)
            if file and not Path(file).is_relative_to(tree):
                sys.exit(f"{module} came from {file}, which is not in {tree}")
        kept = {"steps": each.steps, "faults": each.faults}
        text = json.dumps(kept | {"seconds": time.perf_counter() - started})
        # Several comparisons may run at once: each has its own folder, and they share the store.
        draft = Path(store, f"{name}.{os.getpid()}")
        draft.write_text(text.replace(str(work), "/work-folder"))
        draft.replace(Path(store, f"{name}.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
