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
    if not tool and gate.toolbox.toolsets:  # They have not been asked, so one of them may have it.
        return None
    if tool and admitted and (lacking := set(admitted.guards or ()) - set(guards_of(tool))):
        return f"the {min(lacking)} of {tool.name}"
    if tool and admitted and admitted.child and not tool.child:
        return f"the agent behind {tool.name}"
    offered = gate.state.offered(call.tool)
    if not tool:
        return f"the tool {call.tool}" if admitted or offered else None
    changed = (
        admitted
        and offered
        and offered["parameters"] != gate.toolbox.records[tool.name]["parameters"]
    )
    if changed and not _accepts(tool, call):
        return f"the version of {tool.name} that takes this call's values"
    return None


def require_code(gate: Gate, call: CallState) -> None:
    if lacking := missing_code(gate, call):
        raise MissingCode(
            f"Run {gate.journal.run_id} was left alone, because this process lacks {lacking}. "
            f"Use a process that has it. If it is gone for good, reject the call {call.item}."
        )


def _accepts(tool: Tool[..., Any], call: CallState) -> bool:
    try:
        _, record = tool.schema.validate(parse_arguments(call.arguments))
    except Invalid:
        return False
    return not call.admitted or call.admitted.args.keys() <= record.keys()


def guards_of(tool: Tool[..., Any]) -> tuple[str, ...]:
    hooks = {"permit": tool.permit, "once key": tool.once}
    return (*(name for name in hooks if hooks[name]), *(f"budget {b.name}" for b in tool.budgets))
