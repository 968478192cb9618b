import subprocess
import sys


def asyncload(*arguments):
    """Run the command as an installed script would run: without the current folder on its path."""
    command = [sys.executable, "-P", "-W", "error", "-m", "asyncload", *arguments]
    return subprocess.run(command, capture_output=True, text=True)
