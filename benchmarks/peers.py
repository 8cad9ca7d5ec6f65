"""The travel team on each framework: SQLite on, telemetry off, and the OpenAI SDK's faster aiohttp transport.

Each yields `ask(question, session_id) -> answer`. With `long`, each has 20 KB of instructions, keeps its history, and
streams every model call. The peers need the `bench` extra.
"""

from contextlib import asynccontextmanager, closing

from common import LEAD, LONG_PREAMBLE, ROLES, TOOLS, travel_team


def sdk_client(url):
    import openai

    return openai.AsyncOpenAI(base_url=url, api_key="none", http_client=openai.DefaultAioHttpClient())


async def last_of(items):
    async for item in items:
        last = item
    return last


@asynccontextmanager
async def teamtape(url, db_file, long=False):
    team = travel_team(url, db_file, preamble=LONG_PREAMBLE * long, add_history_to_context=long)

    async def ask(question, session_id):
        if long:
            return (await last_of(team.arun(question, session_id=session_id, stream=True))).content
        return (await team.arun(question, session_id=session_id)).content

    yield ask


@asynccontextmanager
async def agno(url, db_file, long=False):
    from agno import agent, team
    from agno.db.sqlite import SqliteDb
    from agno.models.openai import OpenAIChat

    async with sdk_client(url) as client:
        model, db = OpenAIChat(id="m", async_client=client), SqliteDb(db_file=db_file)
        preamble, shared = LONG_PREAMBLE * long, {"model": model, "db": db, "telemetry": False}
        members = [
            agent.Agent(name=name, role=role, instructions=preamble or None, tools=[TOOLS[name]], **shared)
            for name, role in ROLES.items()
        ]
        leader = team.Team(
            members=members, name="travel-team", instructions=preamble + LEAD, add_history_to_context=long, **shared
        )

        async def ask(question, session_id):
            if long:
                return (
                    await last_of(leader.arun(question, session_id=session_id, stream=True, yield_run_output=True))
                ).content
            return (await leader.arun(question, session_id=session_id)).content

        yield ask


@asynccontextmanager
async def langgraph(url, db_file, long=False):
    import openai
    from langchain.agents import create_agent
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async def last_words(graph, text, config=None):
        question = {"messages": [{"role": "user", "content": text}]}
        if long and config:  # Its members stream with it.
            events = graph.astream(question, config, stream_mode=["messages", "values"], subgraphs=True)
            return (await last_of(events))[-1]["messages"][-1].content
        return (await graph.ainvoke(question, config))["messages"][-1].content

    def as_tool(name):
        member = create_agent(model, [TOOLS[name]], system_prompt=LONG_PREAMBLE * long + ROLES[name])

        async def delegate(task: str) -> str:
            return await last_words(member, task)

        return StructuredTool.from_function(coroutine=delegate, name=name, description=ROLES[name])

    async with openai.DefaultAioHttpClient() as http, AsyncSqliteSaver.from_conn_string(db_file) as saver:
        model = ChatOpenAI(model="m", base_url=url, api_key="none", http_async_client=http)
        leader = create_agent(
            model, [as_tool(name) for name in ROLES], system_prompt=LONG_PREAMBLE * long + LEAD, checkpointer=saver
        )
        yield lambda question, session_id: last_words(leader, question, {"configurable": {"thread_id": session_id}})


@asynccontextmanager
async def openai_agents(url, db_file, long=False):
    import agents

    async def ignore(event):
        pass

    agents.set_tracing_disabled(True)
    async with sdk_client(url) as client:
        model = agents.OpenAIChatCompletionsModel("m", client)
        members = [
            agents.Agent(
                name, instructions=LONG_PREAMBLE * long + role, tools=[agents.function_tool(TOOLS[name])], model=model
            )
            for name, role in ROLES.items()
        ]
        tools = [
            member.as_tool(member.name.replace("-", "_"), ROLES[member.name], on_stream=ignore if long else None)
            for member in members
        ]
        leader = agents.Agent("travel-team", instructions=LONG_PREAMBLE * long + LEAD, tools=tools, model=model)

        async def ask(question, session_id):
            with closing(agents.SQLiteSession(session_id, db_file)) as session:
                if long:
                    result = agents.Runner.run_streamed(leader, question, session=session)
                    await last_of(result.stream_events())
                    return result.final_output
                return (await agents.Runner.run(leader, question, session=session)).final_output

        yield ask


SYSTEMS = {system.__name__: system for system in (teamtape, agno, langgraph, openai_agents)}
