"""Agent libraries, with their default settings, against a real model on loopback.

They come with the `agents` extra. Only their address is set, and their telemetry switched off.
"""

import asyncio
import socket

import pydantic
import pytest

from bitfold import models

from .servers import KEY, running

pytestmark = pytest.mark.slow

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER, CITY = "What is the temperature in Paris now? Use the tool.", "Where is the Louvre?"
SILENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class Place(pydantic.BaseModel):
    city: str
    country: str


@pytest.fixture(scope="module")
def server():
    with running({"granite": models.quantize(MODEL, "int8")}, slots=1, temperature=0) as server:
        yield server


@pytest.fixture(autouse=True)
def only_the_server(server, monkeypatch):
    """Points the libraries at the server, and stops any that looks for another host."""
    address = dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{server.url}/v1")
    for name, value in (SILENT | address | {"OPENAI_API_KEY": KEY, "no_proxy": "*"}).items():
        monkeypatch.setenv(name, value)
    resolve, others = socket.getaddrinfo, []

    def only_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(f"{host} is not the test's server.")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not others


@pytest.fixture
def tool():
    """A function for the model to call. The test fails unless it was called for Paris."""
    cities = []

    def get_temperature(city: str) -> str:
        """Returns the current temperature in a city.

        Args:
            city: The name of the city.
        """
        cities.append(city)
        return "23 degrees Celsius"

    yield get_temperature
    assert cities and "Paris" in cities[0]


def test_openai_agents_calls_a_tool_and_streams_a_structured_answer(tool):
    from agents import Agent, Runner, function_tool

    async def run():  # The library's HTTP client is bound to one event loop.
        agent = Agent("Assistant", model="granite", tools=[function_tool(tool)])
        assert "23" in (await Runner.run(agent, WEATHER)).final_output
        result = Runner.run_streamed(Agent("Assistant", model="granite", output_type=Place), CITY)
        assert [event async for event in result.stream_events()]
        assert result.final_output.city == "Paris"

    asyncio.run(run())


def test_pydantic_ai_calls_a_tool(tool):
    from pydantic_ai import Agent

    assert "23" in Agent("openai:granite", tools=[tool]).run_sync(WEATHER).output


def test_pydantic_ai_gets_a_structured_answer():
    from pydantic_ai import Agent

    assert Agent("openai:granite", output_type=Place).run_sync(CITY).output.city == "Paris"


def test_smolagents_calls_a_tool(tool):
    import smolagents

    agent = smolagents.ToolCallingAgent([smolagents.tool(tool)], smolagents.OpenAIModel("granite"))
    assert "23" in str(agent.run(WEATHER))


def test_langchain_calls_a_tool(tool):
    from langchain.agents import create_agent

    state = create_agent("openai:granite", [tool]).invoke({"messages": [("user", WEATHER)]})
    assert "23" in state["messages"][-1].text


def test_langchain_gets_a_structured_answer():
    from langchain_openai import ChatOpenAI

    assert ChatOpenAI(model="granite").with_structured_output(Place).invoke(CITY).city == "Paris"
