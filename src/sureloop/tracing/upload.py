"""A program that reads an experiment as JSON, sends it with Braintrust's SDK and prints its URL."""

import json
import sys
from typing import Any

import braintrust
from braintrust.git_fields import GitMetadataSettings

ROWS_AT_ONCE = 100


def add(parent: Any, node: dict[str, Any]) -> None:
    children, end = node.pop("children"), node.pop("end_time")
    span = parent.start_span(set_current=False, **node)
    for child in children:
        add(span, child)
    span.end(end)


def main() -> None:
    about, rows = json.load(sys.stdin.buffer)
    # Or it may send the checkout's author, branch and uncommitted changes.
    no_git = GitMetadataSettings(collect="none")
    experiment = braintrust.init(**about, git_metadata_settings=no_git)
    for count, row in enumerate(rows, 1):
        add(experiment, row)
        if count % ROWS_AT_ONCE == 0:
            experiment.flush()
    print(json.dumps(experiment.summarize(summarize_scores=False).experiment_url))


if __name__ == "__main__":
    main()
