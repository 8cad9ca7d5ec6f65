"""The ways in which a tool call goes wrong that the engine tells apart."""

from teamtape.schema.errors import TeamtapeError


class ArgumentError(TeamtapeError, ValueError):
    """The model's arguments do not fit the tool, which did not run. The text tells the model what to fix."""


class OutcomeUnknown(TeamtapeError):
    """Raise this in a tool that cannot tell whether its effect happened, as when a connection breaks mid-request."""


class ToolHookError(TeamtapeError):
    """A hook tried to run a tool in a way that its confirmation, or its being run only once, forbids."""


class MCPToolError(TeamtapeError):
    """An MCP server could not be reached, or answered that the call failed."""
