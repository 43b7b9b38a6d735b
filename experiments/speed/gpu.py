"""Times whole commands on a GPU beside the CPU, and checks that they find the same.

    python experiments/speed/gpu.py

It uses Ray where that is installed, and the local engine in any case. It ends with status 1 if the
accuracies differ by more than other noise would explain.
"""

import json
import sys

from command import measured

from fedlpl.runtime.cluster import has_ray

STUDIES = {
    "100 clients, no attack": "--clients 100 --rounds 50 --sensitive none --defense none",
    "dp-sgd, attacked": "--rounds 60 --sensitive sex --defense dp-sgd",
}
SAME_ACCURACY = 0.02


def main(device="cuda"):
    places = [("cpu", "local"), (device, "local"), *[(device, "ray")] * has_ray()]
    for name, flags in STUDIES.items():
        accuracies = []
        for where, engine in places:
            found = measured(["simulate", *flags.split(), "--device", where, "--engine", engine])
            print(json.dumps({"case": name, "device": where, "engine": engine} | found), flush=True)
            if found["status"]:
                sys.exit(f"this failed: fedlpl simulate {flags} --device {where} --engine {engine}")
            accuracies.append(found["accuracy"])
        if max(accuracies) - min(accuracies) > SAME_ACCURACY:
            sys.exit(f"{name}: the devices did not train the same model")


if __name__ == "__main__":
    main(*sys.argv[1:])
