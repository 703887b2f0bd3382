"""An agent's tools for somebody else's loop. Each framework's module has one function, `as_tools`.

langchain.py, pydantic_ai.py, openai_agents.py   one framework each, and one extra each
host.py                                          what they share with the MCP gateway
"""
