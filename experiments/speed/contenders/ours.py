"""fedlpl, on the study that the workload was drawn from. Its speed is the one in its result."""

import json
import os
import sys
import time

from workload import WARM_UP_ROUNDS, report

from fedlpl import Study
from fedlpl.commands import simulate
from fedlpl.preparation.prepare import prepare
from fedlpl.runtime.memory import tune_process

tune_process()  # as the command does
ends = {}
study = Study(**json.loads(os.environ["STUDY"]), engine=sys.argv[1])
result = simulate.simulate(prepare(study), lambda _, done: ends.setdefault(done, time.time()))
report(ends[WARM_UP_ROUNDS], result.runs[0].updates_per_second, result.runs[0].accuracy)
