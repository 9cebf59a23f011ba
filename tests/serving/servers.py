"""A server on a free port of the loopback address, in a thread of the test's process."""

import contextlib
import http.client
import json
import threading
import time

import openai

from bitfold.serving.access import Access
from bitfold.serving.application import Api, Server

KEY = "secret"


def connect(url):
    return http.client.HTTPConnection(url.removeprefix("http://"), timeout=120)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Running:
    def __init__(self, api, url):
        self.api, self.url = api, url
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=transport
        )

    def send(self, path, body=None, headers=()):
        """Returns the connection, without waiting for an answer."""
        if isinstance(body, dict):
            body = json.dumps({"model": "tiny"} | body)
        connection = connect(self.url)
        headers = {"Authorization": f"Bearer {KEY}", **dict(headers)}
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *args, **kwargs):
        with contextlib.closing(self.send(*args, **kwargs)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)


@contextlib.contextmanager
def running(model, **settings):
    """A server samples by default, so this one has a seed for the requests that give none."""
    api = Api(model, "tiny", **{"access": Access(KEY), "seed": 0} | settings)
    server = Server(api)
    thread = threading.Thread(target=server.listen)
    thread.start()
    try:
        served = Running(api, server.url)
        with served.client:
            yield served
    finally:
        server.should_exit = True
        thread.join()
