"""Teams of LLM agents on Ray actors, with every step on a tape."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.agent import Agent
    from teamtape.evaluation import aevaluate, compare, evaluate, load_evaluation
    from teamtape.models import AzureOpenAI, Model, OpenAIChat, OpenAIResponses, Prices
    from teamtape.protocols import Hierarchical, Retry, Sequential
    from teamtape.schema.chat import Image, Message
    from teamtape.schema.errors import (
        ClusterError,
        ConfigurationError,
        InputCheckError,
        ModelError,
        OutputCheckError,
        OverloadedError,
        RunFailedError,
        RunNotContinuableError,
        RunNotFoundError,
        SessionNotFoundError,
        StopRun,
        StorageError,
        TeamtapeError,
    )
    from teamtape.schema.events import RunStatus
    from teamtape.schema.limits import Limits
    from teamtape.schema.outputs import Requirement, RunInput, RunOutput, TeamRunOutput
    from teamtape.schema.steps import Brief, Decision, Verdict
    from teamtape.stores.db import PostgresDb, SqliteDb
    from teamtape.team.connection import actor_processes, connect, disconnect
    from teamtape.team.team import Team
    from teamtape.tools import MCPTools, OutcomeUnknown, Resource, RunContext, tool

_HOMES = {
    ".agent": "Agent",
    ".models": "AzureOpenAI Model OpenAIChat OpenAIResponses Prices",
    ".schema.chat": "Image Message",
    ".schema.errors": "ClusterError ConfigurationError InputCheckError ModelError OutputCheckError OverloadedError "
    "RunFailedError RunNotContinuableError RunNotFoundError SessionNotFoundError StopRun StorageError TeamtapeError",
    ".schema.events": "RunStatus",
    ".schema.limits": "Limits",
    ".schema.outputs": "Requirement RunInput RunOutput TeamRunOutput",
    ".schema.steps": "Brief Decision Verdict",
    ".stores.db": "PostgresDb SqliteDb",
    ".evaluation": "aevaluate compare evaluate load_evaluation",
    ".protocols": "Hierarchical Retry Sequential",
    ".team.connection": "actor_processes connect disconnect",
    ".team.team": "Team",
    ".tools": "MCPTools OutcomeUnknown Resource RunContext tool",
}

__all__ = [
    "Agent",
    "AzureOpenAI",
    "Brief",
    "ClusterError",
    "ConfigurationError",
    "Decision",
    "Hierarchical",
    "Image",
    "InputCheckError",
    "Limits",
    "MCPTools",
    "Message",
    "Model",
    "ModelError",
    "OpenAIChat",
    "OpenAIResponses",
    "OutcomeUnknown",
    "OutputCheckError",
    "OverloadedError",
    "PostgresDb",
    "Prices",
    "Requirement",
    "Resource",
    "Retry",
    "RunContext",
    "RunFailedError",
    "RunInput",
    "RunNotContinuableError",
    "RunNotFoundError",
    "RunOutput",
    "RunStatus",
    "Sequential",
    "SessionNotFoundError",
    "SqliteDb",
    "StopRun",
    "StorageError",
    "Team",
    "TeamRunOutput",
    "TeamtapeError",
    "Verdict",
    "actor_processes",
    "aevaluate",
    "compare",
    "connect",
    "disconnect",
    "evaluate",
    "load_evaluation",
    "tool",
]

__getattr__, __dir__ = lazy_names(__name__, _HOMES)
