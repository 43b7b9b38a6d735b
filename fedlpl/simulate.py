"""`python -m fedlpl.simulate` is `fedlpl simulate`."""

import sys

from fedlpl.cli import app

if __name__ == "__main__":
    app(["simulate", *sys.argv[1:]], prog_name="fedlpl")
