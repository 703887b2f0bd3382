"""`python -m sureloop`."""

from sureloop.cli import main

main()
