"""`seethru completion`: print a shell's completion script."""

import sys
from typing import Literal

from seethru._cli.main import build_app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the script that makes a shell complete commands, options and file names.

    Load it with `source <(seethru completion bash)`, or install it permanently with `seethru --install-completion`.

    Args:
        shell: The shell to write the script for.
    """
    sys.stdout.write(build_app().generate_completion(shell=shell))
