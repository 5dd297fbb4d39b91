"""`python -m dtopk` is the `dtopk` command."""

from dtopk.cli import main

if __name__ == "__main__":
    main()
