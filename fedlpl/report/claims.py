"""What an assessment says of the defense that a recorded app claims."""

from collections.abc import Iterator

from fedlpl.report.blocks import Bullets, Heading, Paragraph, ReportBlock
from fedlpl.report.words import QUESTIONS, capitalized, joined
from fedlpl.results.assessment import Assessment
from fedlpl.results.claims import Claim

IF_IT_CLIPS = "if the app clips as declared"
BOUNDED = (
    f"✓ bounded {IF_IT_CLIPS}",
    "the recording has the noise that the app claims, so no attack on it can go past the limit, as "
    "long as the app also clips and samples as it claims; a recording cannot show that",
)


def claim_of(result: object) -> Claim | None:
    """Return the test of the app's claim, if this is an assessment of an app that makes one."""
    return result.runs[0].claim if isinstance(result, Assessment) else None


def advice(result: Assessment, claim: Claim) -> Iterator[str]:
    """Say whether the app can be used as it was recorded."""
    name = claim.defense.partition(":")[0]
    causes = " Also, ".join(f"{reason.partition('; ')[0]}." for reason in claim.reasons)
    if claim.verdict == "contradicted":
        yield f"The app does NOT do the {name} that it claims: {causes}"
        yield "Nothing is proved of it. Do not use it until a new recording bears the claim out."
    elif claim.verdict == "inconclusive":
        yield f"The recording cannot show whether the app's claim of {name} holds: {causes}"
        yield "So nothing is proved of it, and we cannot recommend it as recorded."
    else:
        yield f"The recording agrees with the app's claim of {name}: {_measured(claim)}."
        yield from _what_follows(result)


def steps(result: Assessment, claim: Claim) -> Iterator[str]:
    """Say what to do next, to whoever types the commands."""
    yield from (f"{capitalized(reason)}." for reason in claim.reasons if "; " in reason)
    if result.offered:
        yield "To take the risk to a site's make-up knowingly, add --accept make-up."


def section(result: Assessment) -> Iterator[ReportBlock]:
    """Show what was claimed, and what any bound rests on."""
    if (claim := claim_of(result)) is None:
        return
    yield Heading("What the app claims")
    yield Paragraph(f"It claims {claim.defense}. For this recording that means {claim.terms}.")
    if claim.verdict == "agrees":
        yield Paragraph("Every bound also rests on these, which no recording can show:")
        yield Bullets(claim.assumptions)


def _measured(claim: Claim) -> str:
    assert claim.interval
    low, high = claim.interval
    return f"its messages hold {claim.noise:.0%} of the declared noise ({low:.0%} to {high:.0%})"


def _what_follows(result: Assessment) -> Iterator[str]:
    unbounded = [risk.risk for risk in result.risks if risk.status != "bounded"]
    accepted = [QUESTIONS[x].lower() for x in unbounded if x in result.accepted()]
    rest = [QUESTIONS[x].lower() for x in unbounded if x not in result.accepted()]
    if result.recommended:
        but = f", except for {joined(accepted)}, which you accept" if accepted else ""
        yield f"So, {IF_IT_CLIPS}, it is within your limits{but}."
    elif result.offered:
        yield f"So, {IF_IT_CLIPS}, each person is protected within your limits."
    if rest:
        yield f"The claim does not keep within your limits: {joined(rest)}."
    if result.runs[0].defense not in result.useful:
        yield "Its model is not clearly better than guessing."
    if not result.recommended:
        yield "We cannot recommend it as it stands."
