"""A server on a free port of the loopback address, in a thread of the test's process."""

import asyncio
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


def watch_the_loop(monkeypatch, steps):
    """Returns a dict that says, of each `(owner, name)` that ran, if it did on an event loop."""
    on_the_loop = {}

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*args, **kwargs):
            on_the_loop.setdefault((owner, name), False)
            with contextlib.suppress(RuntimeError):
                on_the_loop[owner, name] |= bool(asyncio.get_running_loop())
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, watched)

    for step in steps:
        watch(*step)
    return on_the_loop


class Running:
    def __init__(self, api, url):
        self.api, self.url = api, url
        transport = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=transport
        )

    @property
    def worker(self):
        [worker] = self.api.workers
        return worker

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
    """A server samples by default, so this one has a seed for the requests that give none.

    A lone model is named "tiny".
    """
    named = model if isinstance(model, dict) else {"tiny": model}
    api = Api(named, **{"access": Access(KEY), "seed": 0} | settings)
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
