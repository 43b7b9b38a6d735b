"""The settings of `fedlpl audit`."""

from pydantic import ConfigDict

from fedlpl.config.fields import Positive, Settings, option


class AuditSettings(Settings):
    """The settings of `fedlpl audit`, but for the defense."""

    model_config = ConfigDict(allow_inf_nan=False)

    claim: float | None = option(
        None,
        "Test this epsilon, in nats. Default: the defense's own.",
        metavar="EPSILON",
        ge=0,
        le=1e3,
    )
    delta: float | None = option(
        None, "The claim's delta. Default: the defense's own, or 1e-5.", ge=0, lt=1
    )
    confidence: float = option(0.95, "Of the whole verdict.", ge=0.5, le=0.999_999)
    trials: int | None = option(
        None,
        "Scored trials of each input. Default: suits the defense.",
        metavar="N",
        ge=100,
        le=10_000_000,
    )
    size: int | None = option(
        None,
        "Coordinates in a message. Default: both 32 and 20,000.",
        metavar="N",
        ge=1,
        le=1_000_000,
    )
    seed: int = option(0, "Seed of every random draw.", metavar="N", ge=0)
    timeout: Positive | None = option(None, "Seconds for one call of your code. Default: 600.")
