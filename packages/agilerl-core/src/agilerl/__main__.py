"""`python -m agilerl`."""

from agilerl.cli import main

if __name__ == "__main__":
    main()
