"""`python -m seethru` is the `seethru` command."""

from seethru._cli.main import main

if __name__ == "__main__":
    main()
