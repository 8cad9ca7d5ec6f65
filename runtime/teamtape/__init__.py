"""Teams of LLM agents on Ray actors, with every step on a tape."""

from typing import TYPE_CHECKING

from teamtape.lazy import lazy_names

if TYPE_CHECKING:
    from teamtape.agent import Agent as Agent
    from teamtape.engine.spec import Compaction as Compaction
    from teamtape.evaluation import (
        Score as Score,
        ablame as ablame,
        aevaluate as aevaluate,
        aoptimize as aoptimize,
        blame as blame,
        compare as compare,
        compare_many as compare_many,
        evaluate as evaluate,
        load_evaluation as load_evaluation,
        optimize as optimize,
    )
    from teamtape.models import (
        AzureOpenAI as AzureOpenAI,
        Claude as Claude,
        Gemini as Gemini,
        Model as Model,
        OpenAIChat as OpenAIChat,
        OpenAIResponses as OpenAIResponses,
        Prices as Prices,
        ProviderModel as ProviderModel,
    )
    from teamtape.protocols import Hierarchical as Hierarchical, Retry as Retry, Sequential as Sequential
    from teamtape.protocols.registry import TeamMode as TeamMode
    from teamtape.schema.chat import Image as Image, Message as Message
    from teamtape.schema.errors import (
        ClusterError as ClusterError,
        ConfigurationError as ConfigurationError,
        InputCheckError as InputCheckError,
        ModelError as ModelError,
        OutputCheckError as OutputCheckError,
        OverloadedError as OverloadedError,
        RunFailedError as RunFailedError,
        RunNotContinuableError as RunNotContinuableError,
        RunNotFoundError as RunNotFoundError,
        SessionBusyError as SessionBusyError,
        SessionNotFoundError as SessionNotFoundError,
        StopRun as StopRun,
        StorageError as StorageError,
        TeamtapeError as TeamtapeError,
    )
    from teamtape.schema.events import RunStatus as RunStatus
    from teamtape.schema.files import File as File
    from teamtape.schema.limits import Limits as Limits
    from teamtape.schema.outputs import (
        Requirement as Requirement,
        RunInput as RunInput,
        RunOutput as RunOutput,
        TeamRunOutput as TeamRunOutput,
    )
    from teamtape.schema.steps import Brief as Brief, Decision as Decision, Verdict as Verdict
    from teamtape.stores.db import PostgresDb as PostgresDb, SqliteDb as SqliteDb
    from teamtape.team.connection import (
        actor_processes as actor_processes,
        connect as connect,
        disconnect as disconnect,
    )
    from teamtape.team.team import Team as Team
    from teamtape.tools import (
        MCPTools as MCPTools,
        OutcomeUnknown as OutcomeUnknown,
        Resource as Resource,
        RunContext as RunContext,
        tool as tool,
    )

__getattr__, __dir__ = lazy_names(__name__)
__all__ = __dir__()
