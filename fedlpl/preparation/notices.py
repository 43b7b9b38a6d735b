"""What the user should hear of a study that can still run."""

from collections.abc import Iterator

from fedlpl.config.fields import flag
from fedlpl.config.study import Study
from fedlpl.data.dataset import Dataset
from fedlpl.data.encoding import Category, Encoding, Labels
from fedlpl.data.restatement import restating


def data_notices(
    study: Study,
    dataset: Dataset,
    labels: Labels,
    encoding: Encoding | None,
    fitted: dict[str, int],
) -> Iterator[str]:
    for name in study.task or ():
        if blank := int(dataset.table[name].isna().sum()):
            yield f"{name} is missing in {blank:,} rows, which are kept as a class of their own"
    columns = encoding.columns if encoding else ()
    for name in restating(dataset.table[[column.name for column in columns]], labels.codes):
        yield (
            f"{name} restates the task's label, so the model needs nothing else and the result "
            f"will not be that of a real task; if it is not a real input, pass --drop {name}"
        )
    for column in columns:
        if isinstance(column, Category) and column.pooled:
            yield (
                f"{column.name} has many categories; the model gets the commonest "
                f"{len(column.categories) - 1}, and the rest as one"
            )
    if fitted:
        flags = " ".join(f"{flag(name)} {value}" for name, value in fitted.items())
        yield (
            f"{len(dataset):,} rows are few, so this runs with {flags}; the attacker has few rows "
            'too, so "not shown" says little'
        )
