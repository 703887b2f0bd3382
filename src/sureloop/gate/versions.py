"""Whether this process has the code under which a call was made.

During a deploy, old and new processes share a store. One that would judge a call by other rules
must leave it for one that has the right ones.
"""

from typing import Any

from sureloop.errors import MissingCode
from sureloop.gate.gate import Gate
from sureloop.journal.call import CallState
from sureloop.tools import Tool
from sureloop.tools.parsing import Invalid, parse_arguments


def missing_code(gate: Gate, call: CallState) -> str | None:
    """What this process lacks of the code under which a call was made, if anything."""
    tool, admitted = gate.toolbox.tools.get(call.tool), call.admitted
    if not tool:
        if gate.toolbox.toolsets:  # They have not been asked, so one of them may have it.
            return None
        return f"the tool {call.tool}" if admitted or gate.state.offered(call.tool) else None
    if not admitted:
        return None
    if admitted.guards and (lacking := set(admitted.guards) - set(guards_of(tool))):
        return f"the {min(lacking)} of {tool.name}"
    if admitted.child and not tool.child:
        return f"the agent behind {tool.name}"
    if _has_changed(gate, tool) and not _accepts(tool, call):
        return f"the version of {tool.name} that takes this call's values"
    return None


def require_code(gate: Gate, call: CallState) -> None:
    if lacking := missing_code(gate, call):
        raise MissingCode(
            f"Run {gate.journal.run_id} was left alone, because this process lacks {lacking}. "
            f"Use a process that has it. If it is gone for good, reject the call {call.item}."
        )


def _has_changed(gate: Gate, tool: Tool[..., Any]) -> bool:
    """Whether the tool had other parameters when the run's open calls were proposed."""
    if gate.state.tools is gate.toolbox.record:
        return False
    then, now = gate.state.offered(tool.name), gate.toolbox.records[tool.name]
    return then is not None and then["parameters"] != now["parameters"]


def _accepts(tool: Tool[..., Any], call: CallState) -> bool:
    try:
        _, record = tool.schema.validate(parse_arguments(call.arguments))
    except Invalid:
        return False
    return not call.admitted or call.admitted.args.keys() <= record.keys()


def guards_of(tool: Tool[..., Any]) -> tuple[str, ...]:
    hooks = {"permit": tool.permit, "once key": tool.once}
    return (*(name for name in hooks if hooks[name]), *(f"budget {b.name}" for b in tool.budgets))
