"""The ways in which a tool call goes wrong that the engine tells apart."""

from teamtape.schema.errors import TeamtapeError


class ArgumentError(TeamtapeError, ValueError):
    """The model's arguments do not fit the tool, which did not run. The text tells the model what to fix."""


class OutcomeUnknown(TeamtapeError):
    """Raise this in a tool that cannot tell whether its effect happened, as when a connection breaks mid-request."""


class ToolHookError(TeamtapeError):
    """A hook tried to run a tool in a way that its confirmation, or its being run only once, forbids."""


class ToolRefusedError(TeamtapeError):
    """The user's code called a tool directly inside a run, and the tool's rules forbid that."""


class ForgottenDependency(TeamtapeError, KeyError):
    """The run was started with this dependency, and was not given it again."""

    def __str__(self) -> str:
        return (
            f"This run was started with the dependency {self.args[0]!r}, which was not given again. "
            f"Go on with continue_run(..., dependencies={{{self.args[0]!r}: ...}})."
        )


class MCPToolError(TeamtapeError):
    """An MCP server could not be reached, or answered that the call failed."""
