"""Keywords that come from agno: what to use for those that we lack, and the parts behind those that we take."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from teamtape.schema.errors import UnknownKeywordError, bad_value, refuse_unknown

_INSTEAD = {
    "knowledge knowledge_filters knowledge_retriever search_knowledge add_knowledge_to_context update_knowledge "
    "enable_agentic_knowledge_filters": "Give it a tool that searches your documents, or MCPTools.",
    "memory_manager enable_agentic_memory enable_user_memories update_memory_on_run add_memories_to_context "
    "learning": "Keep what it learns with tools of your own, and read that back in a function given as instructions=.",
    "enable_session_summaries add_session_summary_to_context session_summary_manager compress_tool_results "
    "compression_manager": "Use compaction=Compaction(max_tokens=...) with add_history_to_context=True.",
    "offload_tool_results": "Use max_tool_result_chars=.",
    "add_team_history_to_members num_team_history_runs": "The team's add_history_to_context=True and "
    "num_history_runs= give the conversation to whoever answers the user.",
    "num_history_messages max_tool_calls_from_history": "Bound history with num_history_runs= or max_history_tokens=.",
    "read_chat_history read_tool_call_history": "Use add_history_to_context=True.",
    "search_past_sessions search_session_history": "Give it a tool that reads db.get_sessions() and db.get_turns().",
    "respond_directly": 'Use mode="route".',
    "delegate_to_all_members": 'Use mode="broadcast".',
    "determine_input_for_members": "Drop it: a member always gets the user's question beside its task.",
    "share_member_interactions": 'Use protocol=Coordinate(context="everything").',
    "get_member_information_tool add_member_tools_to_context": "Say what each member can do in its role=.",
    "system_message expected_output additional_context introduction add_location_to_context": "Use instructions=.",
    "add_name_to_context": "Drop it: the system prompt always has the name.",
    "additional_input": "Pass run() a list of messages.",
    "add_session_state_to_context add_dependencies_to_context "
    "resolve_in_context": "Give instructions= a function of run_context that writes them out.",
    "enable_agentic_state": "Give it a tool that changes run_context.session_state.",
    "tool_call_limit": "Use limits={'max_tool_calls': ...}.",
    "retries delay_between_retries exponential_backoff": "Give the model retries= and retry_delay=.",
    "fallback_models fallback_config": "Give the model fallbacks=.",
    "reasoning reasoning_model reasoning_agent": "Give the model reasoning_effort=.",
    "use_json_mode structured_outputs": "Give the model structured_output=.",
    "parser_model output_model": 'Make that model the last member, under protocol="sequential".',
    "debug_mode debug_level": "print_response() shows each step, as do `teamtape show` and `teamtape view`.",
    "cache_session": "Drop it: a session is always read from the database.",
    "store_events store_tool_messages store_history_messages store_media": "Drop it: the tape keeps everything.",
    "stream_member_events stream_intermediate_steps events_to_skip": "A stream has every event. Pick by their class.",
    "yield_run_output": "Drop it: the last item of a stream is always the output.",
    "stream metadata": "Pass it to run().",
    "output_schema add_history_to_context markdown": "Pass it to the Agent or the Team.",
}
ADVICE = {keyword: advice for keywords, advice in _INSTEAD.items() for keyword in keywords.split()}


def check_keywords(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = list(known)
    for word in given:
        if word in ADVICE and word not in names:
            raise UnknownKeywordError(f"{what} has no keyword {word!r}. {ADVICE[word]}")
        refuse_unknown(what, [word], names)


@dataclass(frozen=True)
class CurrentTime:
    """The instructions behind `add_datetime_to_context`."""

    zone: str | None
    format: str | None

    def __post_init__(self) -> None:
        try:
            self._now()
        except (LookupError, OSError, ValueError):
            raise bad_value("timezone_identifier", self.zone, "a known time zone, such as 'Europe/Paris'") from None

    def _now(self) -> datetime:
        return datetime.now(ZoneInfo(self.zone)) if self.zone else datetime.now().astimezone()

    def __call__(self) -> str:
        now = self._now()
        return f"The date and time now: {now.strftime(self.format) if self.format else now.isoformat(' ', 'seconds')}"
