"""The journal: each run is a list of events that only grows.

Everything that is known of a run is computed from its events, so a process that starts after a
crash knows exactly what the one before it knew. Read the files in this order:

    call.py       the stages of one call, and the table of moves between them
    state.py      a run's events folded into its state
    journal.py    appending events while other processes may be appending too
    index.py      what is committed with the events, for lists and for rules across runs
    family.py     keeping a parent run and its children in step
    storage.py    work on many runs: listing, deleting and backups
    format.py     the stored form of an event, and upgrades from older formats
    run.py, report.py, packing.py    what users get
    observers.py, wakeups.py         telling listeners and followers of new events
"""
