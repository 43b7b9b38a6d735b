"""The settings of each part of a study. A part's code is given its own, and sees no other's."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fedlpl.config.fields import (
    OR_DATA,
    Names,
    Positive,
    Real,
    Settings,
    Spec,
    Specs,
    Trait,
    Whole,
    digits_as_text,
    one_of,
    option,
    or_object,
)
from fedlpl.sharing.ways import Sharing, sharing_of, values_of

_ONE_MESSAGE = "bench attacks single messages at fixed weights; use fedlpl simulate"
_EVERY_CLIENT = "bench asks the clients that it attacks; use fedlpl simulate"
_NO_GAIN = "bench measures no gain in bits to limit; use fedlpl simulate or compare"
_SLOW, _LATER = Trait.SLOW, Trait.AFTER_TRAINING
_PRIVATE = Trait.MACHINE | Trait.UNREPEATED

Device = Literal["auto", "cpu", "cuda"]
DEVICE = "Where to compute. auto takes a GPU for images or a large model."
EFFORT = "Multiplies every attacker's budget: its shadows, rounds and steps."

Effort = Annotated[Positive, Field(ge=0.01, le=100)]
Share = Annotated[str | None, *one_of(partial(values_of, "share"))]
Metric = Literal["accuracy", "balanced-accuracy", "auroc", "f1", "r2"]
Bits = Annotated[Real, Field(ge=0, allow_inf_nan=False)]


class DataSettings(Settings):
    """Which data is used, and which of its columns are the task and the secrets."""

    data: Annotated[str, OR_DATA] = option(
        "adult",
        "adult, lfwa or texas; or your own file (CSV, xlsx, Parquet, JSON, npz, ...) or folder.",
        _SLOW,
    )
    data_dir: Path | None = option(
        None, "Folder of data sets. Default: $FEDLPL_DATA_DIR.", Trait.UNKEYED | Trait.SAME_ROUNDS
    )
    task: Names | None = option(
        None, "The label: a column, or a rule such as age>=45. Several make one joint label.", _SLOW
    )
    sensitive: Names | None = option(
        None, "Attributes to scan, such as sex,age>=45. 'none' only trains.", _SLOW | _LATER
    )
    drop: Names = option((), "Columns withheld from the model.", _SLOW)
    group: str | None = option(
        None,
        "The column that says whose record a row is, or none. Default: one that plainly names "
        "people.",
        _SLOW,
    )
    bins: Annotated[Names, BeforeValidator(digits_as_text)] = option(
        (), "For a numeric task or secret: a count, or cuts such as age=30/45/60.", _SLOW
    )


class FileSettings(Settings):
    """How the user's own files are read."""

    read: Names = option(
        (),
        "Settles what your file leaves open: header=LINE or none, sheet=, encoding=, "
        "separator=, decimal=point or comma, dates=day-first or month-first, "
        "missing=, not-missing=, labels=, row-names=yes or no, types=guessed, "
        "ragged=skip, input=, arrays=images or signals, case=keep or merge, personal=keep, "
        "outliers=keep.",
        _SLOW,
    )
    kinds: Names = option(
        (), "Reads a column as number, category, date, image or skip: zip=category.", _SLOW
    )
    images: Path | None = option(None, "The folder of images that your table labels.", _SLOW)
    image_size: Annotated[str | None, BeforeValidator(digits_as_text)] = option(
        None, "SIDE or HEIGHTxWIDTH. Default: images are shrunk to at most 64, and signals never."
    )
    text: str | None = option(None, "The column of texts that the model takes as input.", _SLOW)
    max_tokens: Whole | None = option(
        None, "Longer texts are cut to so many tokens. Default: 256.", ge=4, le=8192
    )


class FederationSettings(Settings):
    """How many clients train, for how long, and on what batches."""

    clients: Whole = option(
        10, "Number of clients. With --partition by:COLUMN or a folder of sites: one a site.", ge=1
    )
    clients_per_round: Whole | None = option(
        None,
        "How many clients are sampled in each round. Default: all.",
        not_in_bench=_EVERY_CLIENT,
        ge=1,
    )
    drop_out: Annotated[Real, Field(ge=0, lt=1)] | None = option(
        None,
        "The chance that a sampled client sends nothing in a round.",
        not_in_bench=_EVERY_CLIENT,
    )
    rounds: Whole | None = option(
        None,
        "Rounds of training. Default: 300, or for batches 200 of images and 50 of texts.",
        ge=1,
        le=1_000_000,
    )
    batch_size: Whole = option(32, "Records in a batch.", ge=1, le=4096)
    seed: Whole = option(0, "Seed of every random draw.", ge=0)

    @property
    def sampled(self) -> int:
        """How many clients are asked in a round."""
        return self.clients_per_round or self.clients


class TrainingSettings(Settings):
    """What clients train, and what they send of it."""

    share: Annotated[str, *one_of(partial(values_of, "share"))] = option(
        "gradients", f"What clients send. One of: {', '.join(values_of('share'))}.", _LATER
    )
    model: Annotated[str | None, or_object("Module")] = option(
        None,
        "mlp, linear, cnn256, lenet, convnet, resnet18, resnet20, vit, tabnet, dan, signalnet, a "
        "pretrained hf:NAME or hf:FOLDER, or your FILE.py:function. Default: the data set's own.",
        _SLOW,
    )
    batch_norm: Literal["train", "eval"] = option(
        "train", "eval makes an image model's BatchNorm use its stored statistics, not the batch's."
    )
    lora: Whole | None = option(
        None, "With hf:NAME, train only adapters of this rank and the output layer.", ge=1, le=8192
    )
    layer: str | None = option(
        None, "Whose activations are sent. Default: the last hidden layer.", _SLOW | _LATER
    )
    code_stretch: Annotated[Real, Field(ge=0.01, le=100)] | None = option(
        None, "Multiplies the bound of censoring's narrow code. Default: by the model, 1 to 8."
    )
    code_restraint: Annotated[Real, Field(ge=0, le=100)] | None = option(
        None, "Multiplies the penalty on saturating that code. Default: 1, but 0 for mlp."
    )
    setting: Annotated[str | None, *one_of(partial(values_of, "setting"))] = option(
        None, "When activations are sent: inference (default, after training) or split.", _LATER
    )
    local_steps: Whole | None = option(
        None, "Steps a round under --share updates. Default: 4.", ge=1, le=100
    )
    local_epochs: Whole | None = option(
        None, "Passes over a client's records a round, in place of --local-steps.", ge=1, le=100
    )
    learning_rate: Positive | None = option(
        None, "Step size. Default: the model's, lowered to suit the optimizer and any noise."
    )

    @property
    def sharing(self) -> Sharing:
        """The way of sharing that `share` and `setting` name."""
        return sharing_of(self.share, self.setting)


class RecipeSettings(Settings):
    """How clients and the server optimize, and what the model is judged by."""

    optimizer: str | None = option(
        None,
        "sgd, momentum, adam or adamw, as NAME or NAME:key=value. It runs on the clients under "
        "--share updates, and otherwise at the server. Default: sgd, or Adam for censoring.",
    )
    prox: Annotated[Real, Field(ge=0, le=1e3)] | None = option(
        None, "FedProx's weight, which holds local steps near the server's weights."
    )
    strategy: str = option(
        "fedavg", "The server's: fedavg, fedavgm, fedadam or fedyogi, as NAME or NAME:key=value."
    )
    average: Annotated[Real, Field(ge=0, le=1)] | None = option(
        None,
        "The final model is the mean of the weights after this last share of the rounds. "
        "Default: 0, or 0.1 for cnn256 with no optimizer, rate or strategy chosen.",
    )
    weighting: Literal["equal", "size"] = option("equal", "Each client's weight in the average.")
    keep_local: Names = option(
        (), "Layers that clients train and never send; batchnorm names all such layers.", _SLOW
    )
    objective: Literal["classification", "regression", "multilabel"] = option(
        "classification", "regression takes one numeric --task, and multilabel several tags.", _SLOW
    )
    class_weights: Literal["none", "balanced"] = option(
        "none", "balanced gives each class the same weight in the loss."
    )
    metric: Metric | None = option(
        None,
        "What to judge the model by. Default: accuracy; r2 for regression, auroc for multilabel.",
        _LATER | Trait.SAME_ROUNDS,
        not_in_bench="bench ranks attacks, and no models; leave it out",
    )


class GameSettings(Settings):
    """Who attacks, what is secret, and how hard the attacker tries."""

    game: str | None = option(
        None,
        "The secret: planted[:SHARE] (default for one gradient), matched[:SHARE] (default for "
        "updates and --span), natural, holders, or record (default for activations).",
        _SLOW,
    )
    observer: Literal["server", "participant"] = option(
        "server", "Who attacks.", not_in_bench=_ONE_MESSAGE
    )
    attacker: Spec = option(
        "stack",
        "stack (ours); in the record game, the published forest; or FILE.py:Class, your own "
        "property attacker, which is played beside ours.",
        _LATER | _SLOW,
        not_in_bench=_ONE_MESSAGE,
        json_schema_extra={"enum": ["stack", "forest"]},  # a registered attack may add to them
    )
    witness: Literal["search", "skip"] | None = option(
        None,
        "search (default in the record game) or skip: the rule that leaks most.",
        _LATER,
        not_in_bench=_ONE_MESSAGE,
    )
    active: Annotated[Positive, Field(lt=1)] | None = option(
        None,
        "Client 0 trains the secrets into the model, with this weight (try 0.7).",
        not_in_bench=_ONE_MESSAGE,
    )
    span: Whole = option(
        1, "Rounds that a planted secret lasts, judged together.", not_in_bench=_ONE_MESSAGE, ge=1
    )
    window: str | None = option(
        None,
        "FIRST-LAST: one client has the property in just these rounds.",
        _SLOW,
        not_in_bench=_ONE_MESSAGE,
    )

    probes: Whole = option(
        100,
        "Probe clients for the whole-run game; 0 skips it.",
        _LATER | Trait.SAME_ROUNDS,
        not_in_bench=_ONE_MESSAGE,
        ge=0,
        le=10_000,
    )

    effort: Effort = option(1.0, EFFORT, _LATER | Trait.SAME_ROUNDS)

    @property
    def own_client(self) -> int | None:
        """The attacker's place among the clients, if it has one."""
        return 0 if self.observer == "participant" or self.active is not None else None


class PartitionSettings(Settings):
    """How the records are dealt out among the clients."""

    split_by: Literal["person", "row"] | None = option(
        None, "person (default, where the data names people) or row."
    )
    min_records: Whole = option(1, "Keep only people with this many records.", ge=1)
    label_by: Literal["person", "row"] = option(
        "row", "person gives each record the commonest label among that person's records."
    )
    partition: Annotated[str, or_object("Partitioner")] = option(
        "iid", "Who holds what: iid, dirichlet:ALPHA or by:COLUMN.", _SLOW
    )


class DefenseSettings(Settings):
    """The defenses to try, and the limits that they are held to."""

    defense: Specs | None = option(
        None,
        "NAME or NAME:key=value,key=value; repeat it to compare. "
        "Default: none and ldp:epsilon=2, with dp-sgd for batches of a table or texts.",
        Trait.SEVERAL,
    )
    max_gain: Bits | None = option(
        None,
        "A limit in bits on the upper end of every gain's interval, for one message, also at even "
        "odds for the secret.",
        Trait.SAME_ROUNDS | _LATER,
        not_in_bench=_NO_GAIN,
    )
    max_run_gain: Bits | None = option(
        None, "The same for the whole run.", Trait.SAME_ROUNDS | _LATER, not_in_bench=_NO_GAIN
    )

    @property
    def has_limit(self) -> bool:
        """Whether the user gave a limit on any gain."""
        return (self.max_gain, self.max_run_gain) != (None, None)


class RuntimeSettings(Settings):
    """Where the work runs."""

    engine: Literal["ray", "local"] = option(
        "ray", "Where clients run.", Trait.MACHINE | Trait.OUR_ENGINES | Trait.WHOLE_SUITE
    )
    workers: Whole | None = option(
        None,
        "Ray workers. Default: about one a core, at most 8.",
        _PRIVATE | Trait.OUR_ENGINES | Trait.WHOLE_SUITE,
        ge=1,
        le=256,
    )
    ray_address: str | None = option(
        None,
        "HOST:PORT of a running Ray cluster. Default: a private Ray here.",
        _PRIVATE | Trait.OUR_ENGINES | Trait.WHOLE_SUITE,
    )
    timeout: Positive | None = option(
        None, "Seconds for a round's replies, or a call of your code. Default: 600.", _PRIVATE
    )
    device: Device = option("auto", DEVICE, Trait.UNKEYED)


class OutputSettings(Settings):
    """What is stored, and where."""

    out: Path | None = option(
        None, "Folder for result.json and report.html.", _PRIVATE | Trait.WHOLE_SUITE
    )
    force: bool = option(
        False, "Overwrite an earlier result in --out.", _PRIVATE | Trait.WHOLE_SUITE
    )
    examples: bool = option(
        False,
        "Show and store records and values of your own data.",
        Trait.UNSTORED | Trait.WHOLE_SUITE,
    )
    resume: bool = option(
        False, "Continue this study from its checkpoint in --out.", _PRIVATE | Trait.OUR_ENGINES
    )
    keep_trace: bool = option(
        False,
        "Store what the server saw, and a copy of the records, for fedlpl attack.",
        Trait.MACHINE,
        not_in_bench="bench keeps no trace; use fedlpl simulate",
    )
    reuse_model: bool = option(
        False,
        "Cache the undefended model of the record game, or take it from there.",
        _PRIVATE,
        not_in_bench="bench caches its trials unasked; leave it out",
    )
