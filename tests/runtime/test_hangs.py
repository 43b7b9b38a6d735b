"""`--timeout` ends a hang in the user's code, wherever that is called."""

import signal
import time
from pathlib import Path

import numpy as np
import pytest

from fedlpl import RunError
from fedlpl.runtime.hangs import watched
from fedlpl_record import TraceWriter

CODE = """
import time
import fedlpl
from torch import nn

def forever():
    while True:
        try:
            time.sleep(0.01)
        except Exception:
            pass

def builder():
    forever()

def records():
    forever()

class Forward(nn.Linear):
    def __init__(self, features, classes):
        super().__init__(features, classes)

    def forward(self, x):
        forever()

class Scoring(Forward):
    def forward(self, x):
        return forever() if len(x) > 40 else nn.Linear.forward(self, x)

class Defense(fedlpl.CustomDefense):
    def protect(self, messages, generator):
        forever()

class Attack(fedlpl.CustomAttack):
    def recover(self, view):
        forever()
"""
DATA = "--data t.csv --task y --sensitive none --engine local"


@pytest.mark.parametrize(
    ("command", "status", "where"),
    [
        (f"simulate {DATA} --model own.py:builder", 2, "own.py, line 14: builder"),
        (f"simulate {DATA} --model own.py:Forward", 2, "Forward.forward"),
        (f"simulate {DATA} --model own.py:Scoring --defense none", 1, "Scoring.forward"),
        (f"simulate {DATA} --defense own.py:Defense", 2, "Defense.protect"),
        (f"compare {DATA} --defense top.py:Any", 2, "top.py, line 2: importing it"),
        (f"bench {DATA} --attack top.py:Any", 2, "importing it"),
        (f"bench {DATA} --attack own.py:Attack --trials 1", 1, "Attack.recover"),
        ("audit --defense own.py:Defense --claim 1", 2, "Defense.protect"),
        ("attack app --model own.py:builder --data own.py:records --sensitive s", 2, "records"),
    ],
)
def test_a_hang_is_named(fedlpl_command, command, status, where):
    Path("own.py").write_text(CODE)
    Path("top.py").write_text("import time\ntime.sleep(1e6)\n")
    Path("t.csv").write_text("x,y\n" + "".join(f"{n % 7},{'ab'[n % 2]}\n" for n in range(400)))
    trace, arrays = TraceWriter("app"), {"w": np.ones(2, "f")}
    trace.sent(1, arrays)
    trace.received("site", arrays)
    done = fedlpl_command(*command.split(), "--timeout", "0.5", "--json")
    assert done.exit_code == status
    assert f"{where} gave no answer in 0.5 s" in done.stderr + done.stdout


def test_only_one_long_call_of_the_users_is_a_hang():
    def short():
        time.sleep(0.001)

    with watched(0.2):
        time.sleep(0.5)  # the caller's own work
        for _ in range(400):
            short()
    with pytest.raises(RunError, match="<lambda> gave no answer"), watched(0.2):
        (lambda: time.sleep(1e6))()
    assert signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
