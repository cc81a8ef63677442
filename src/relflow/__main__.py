"""`python -m relflow` is the `relflow` command."""

from relflow.cli import main

if __name__ == "__main__":
    main()
