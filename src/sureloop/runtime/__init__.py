"""The runtime: the loop that asks a model what to do, and hands each proposed call to the gate.

loop.py            the loop
replies.py         asking the model, and judging its answer
history.py         the messages that the model is sent
conversations.py   the earlier runs of a conversation; imports.py has those from elsewhere
summaries.py       replacing old history with a summary before the context window is full
sources.py         where the values in a call first appeared
driver.py          what the loop has while it drives one run
driving.py         taking a run, driving it and letting it go
runs.py            reading a run for a public method, and handing it back
children.py        child agents
deciding.py        finding the call that a decision or a callback names
recovery.py        finding the runs that need a driver, and taking them up
notifications.py   telling people of what waits for them
parts.py           what an agent is made of
pace.py            keeping the event loop responsive while thousands of runs are at work
streams.py         passing text and events on as they come
cache.py           runs that are being decided on, kept so that they are not read again
"""
