"""How often the default audit accuses sound defenses, and mildly faulty ones.

python experiments/calibration/audit_power.py
"""

from pathlib import Path

from fedlpl.audit.auditor import audit
from fedlpl.config.commands import AuditSettings

FAULTS = Path(__file__).parents[2] / "tests" / "commands" / "faulty_defenses.py"

# With the number of seeds. `share` is how much of the needed noise is added.
CASES = {
    "rr:epsilon=1": 20,
    f"{FAULTS}:SoundCurve": 20,
    f"{FAULTS}:Sound:epsilon=1,share=0.5": 5,
    f"{FAULTS}:Sound:epsilon=2,share=0.5": 5,
    f"{FAULTS}:Sound:epsilon=1,share=0.7": 5,
    f"{FAULTS}:SoundCurve:epsilon=1,share=0.7": 5,
    f"{FAULTS}:SoundCurve:epsilon=2,share=0.8": 5,
    f"{FAULTS}:SoundCurve:epsilon=2,share=0.9": 5,
}


def main() -> None:
    for spec, seeds in CASES.items():
        found = [audit(spec, AuditSettings(seed=seed)) for seed in range(seeds)]
        lowers = [each.epsilon_lower for each in found]
        print(
            f"{spec.removeprefix(f'{FAULTS}:')}: accused in {sum(each.violated for each in found)} "
            f"of {seeds}; epsilon_lower from {min(lowers):.3f} to {max(lowers):.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
