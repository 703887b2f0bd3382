"""The gate: what stands between a proposed call and its effect.

It knows nothing of models. It takes a call that the journal holds as proposed, and checks it,
waits for decisions on it, and executes it. Read the files in this order:

    checks.py       the one list of checks, run at the proposal and again before each attempt
    duplicates.py   the check for a write that has been proposed before
    versions.py     whether this process has the code under which a call was made
    execute.py      recording the intent, calling the tool, and recording what came of it
    decisions.py    what people decide, and results that arrive by callback
    gate.py         what those need of a run: its journal, its tools and its deadline
    jobs.py         running a tool or a check so that the gate can stop waiting for it
"""
