"""The user's own code: tools, hooks and resources, and how they are called and told apart. None of this is public."""

from teamtape.schema.errors import ArgumentError, MCPToolError, OutcomeUnknown, ToolHookError
from teamtape.tools.calling import call_by_name, call_user, check_parameters, declares, is_async, name_of
from teamtape.tools.context import RunContext
from teamtape.tools.conversion import to_json
from teamtape.tools.fingerprint import fingerprint
from teamtape.tools.function import Tool, ToolSet, as_tools, tool
from teamtape.tools.hooks import check_tool_hook
from teamtape.tools.mcp import MCPTools
from teamtape.tools.resources import Resource, ResourcePool
