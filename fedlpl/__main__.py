"""`python -m fedlpl` is the `fedlpl` command."""

from fedlpl.cli import main

if __name__ == "__main__":
    main()
