"""The travel team on each framework: SQLite on, telemetry off, and the OpenAI SDK's faster aiohttp transport.

Each yields `ask(question, session_id) -> answer`. The peers need the `bench` extra.
"""

from contextlib import asynccontextmanager, closing

from common import LEAD, ROLES, TOOLS, travel_team


def sdk_client(url):
    import openai

    return openai.AsyncOpenAI(base_url=url, api_key="none", http_client=openai.DefaultAioHttpClient())


@asynccontextmanager
async def teamtape(url, db_file):
    team = travel_team(url, db_file)

    async def ask(question, session_id):
        return (await team.arun(question, session_id=session_id)).content

    yield ask


@asynccontextmanager
async def agno(url, db_file):
    from agno import agent, team
    from agno.db.sqlite import SqliteDb
    from agno.models.openai import OpenAIChat

    async with sdk_client(url) as client:
        model, db = OpenAIChat(id="m", async_client=client), SqliteDb(db_file=db_file)
        members = [
            agent.Agent(name=name, role=role, tools=[TOOLS[name]], model=model, db=db, telemetry=False)
            for name, role in ROLES.items()
        ]
        leader = team.Team(members=members, name="travel-team", instructions=LEAD, model=model, db=db, telemetry=False)

        async def ask(question, session_id):
            return (await leader.arun(question, session_id=session_id)).content

        yield ask


@asynccontextmanager
async def langgraph(url, db_file):
    import openai
    from langchain.agents import create_agent
    from langchain_core.tools import StructuredTool
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    async def last_words(graph, text, config=None):
        return (await graph.ainvoke({"messages": [{"role": "user", "content": text}]}, config))["messages"][-1].content

    def as_tool(name):
        member = create_agent(model, [TOOLS[name]], system_prompt=ROLES[name])

        async def delegate(task: str) -> str:
            return await last_words(member, task)

        return StructuredTool.from_function(coroutine=delegate, name=name, description=ROLES[name])

    async with openai.DefaultAioHttpClient() as http, AsyncSqliteSaver.from_conn_string(db_file) as saver:
        model = ChatOpenAI(model="m", base_url=url, api_key="none", http_async_client=http)
        leader = create_agent(model, [as_tool(name) for name in ROLES], system_prompt=LEAD, checkpointer=saver)
        yield lambda question, session_id: last_words(leader, question, {"configurable": {"thread_id": session_id}})


@asynccontextmanager
async def openai_agents(url, db_file):
    import agents

    agents.set_tracing_disabled(True)
    async with sdk_client(url) as client:
        model = agents.OpenAIChatCompletionsModel("m", client)
        members = [
            agents.Agent(name, instructions=role, tools=[agents.function_tool(TOOLS[name])], model=model)
            for name, role in ROLES.items()
        ]
        tools = [member.as_tool(member.name.replace("-", "_"), ROLES[member.name]) for member in members]
        leader = agents.Agent("travel-team", instructions=LEAD, tools=tools, model=model)

        async def ask(question, session_id):
            with closing(agents.SQLiteSession(session_id, db_file)) as session:
                return (await agents.Runner.run(leader, question, session=session)).final_output

        yield ask


SYSTEMS = {system.__name__: system for system in (teamtape, agno, langgraph, openai_agents)}
