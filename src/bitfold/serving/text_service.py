"""The endpoints of a language model: chat completions and completions."""

import asyncio
import functools
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.generation.completions import Request, with_defaults
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Update
from bitfold.models.generation.tool_calls import Fields
from bitfold.models.inputs.tokenizer import template_options
from bitfold.models.language_model import ContextError, LanguageModel
from bitfold.serving.choices import ChatChoice, TextChoice
from bitfold.serving.encoding import event_stream, json_response, to_json
from bitfold.serving.refusals import ApiError
from bitfold.serving.schemas import ChatQuery, TextQuery
from bitfold.serving.worker import Worker

Answers = Sequence[ChatChoice | TextChoice]
Updates = AsyncIterator[tuple[int, Update]]


class TextService:
    """`defaults` are options of `generate`, or a `system` message, for requests without them."""

    def __init__(
        self, lm: LanguageModel, slots: int, queue: int, memory: float, defaults: dict[str, Any]
    ) -> None:
        options = with_defaults(lm, defaults, temperature=1.0, max_tokens=lm.config.context)
        self.lm, self._system, self._defaults = lm, options.pop("system", None), options
        # This also refuses bad defaults before any request.
        settings = Request(lm, ["Hello"], **{"drafts": True} | options).settings
        self.worker = Worker(Engine.serving(lm, slots, memory, **settings), queue)
        self.context = self.worker.engine.context
        self._watchers: set[asyncio.Task[None]] = set()

    def warm_ups(self) -> list[Callable[[], object]]:
        return self.worker.engine.warm_ups()

    async def start(
        self, query: ChatQuery | TextQuery, http: HttpRequest, field: str
    ) -> tuple[Answers, Updates]:
        """Starts a job for each choice. A refusal of the prompt's length names `field`."""
        self.worker.check(1)
        choices = await run_in_threadpool(self._prepare, query, field)
        return choices, self._submit(choices, http)

    async def answer(self, query: ChatQuery | TextQuery, http: HttpRequest) -> Response:
        field = "messages" if isinstance(query, ChatQuery) else "prompt"
        choices, updates = await self.start(query, http, field)
        first = choices[0]
        head = {"id": f"{first.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        head |= {"model": query.model, "object": first.piece_kind}
        if query.stream:
            return event_stream(_events(query, head, choices, updates))
        totals = await collect(updates, len(choices))

        def respond() -> Response:
            wholes = [{"index": i} | choices[i].whole(total) for i, total in enumerate(totals)]
            fields = {"object": first.whole_kind, "choices": wholes}
            return json_response(head | fields | {"usage": _usage(choices, query.n)})

        return await run_in_threadpool(respond)

    def _prepare(self, query: ChatQuery | TextQuery, field: str) -> Answers:
        try:
            given = query.prompts()
            self.worker.check(len(given) * query.n)
            prompts = [prompt for prompt in given for _ in range(query.n)]
            make = self._chat_choices if isinstance(query, ChatQuery) else self._text_choices
            choices = make(query, prompts)  # type: ignore[arg-type]
            for choice in choices:
                choice.job.scope = query.user, query.safety_identifier, query.prompt_cache_key
                self.worker.engine.check(choice.job)
        except ContextError as error:
            raise ApiError(400, str(error), field, "context_length_exceeded") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise ApiError(400, str(error)) from None
        return choices

    def _chat_choices(self, query: ChatQuery, prompts: list[Any]) -> Answers:
        options = self._defaults | query.options()
        if self._system and prompts[0][0]["role"] != "system":
            prompts = [[{"role": "system", "content": self._system}, *each] for each in prompts]
        given = query.template_options(template_options(self.lm.tokenizer))
        options["template_options"] = options.get("template_options", {}) | given
        jobs = Request(self.lm, prompts, **options).jobs
        return [ChatChoice(job, self.lm.tokenizer) for job in jobs]

    def _text_choices(self, query: TextQuery, prompts: list[Any]) -> Answers:
        options = self._defaults | query.options() | {"template_options": None}
        tokenizer, choices = self.lm.tokenizer, []
        if query.echo and isinstance(self.lm, EncoderDecoder):
            raise ApiError(
                400, "An encoder-decoder does not continue its prompt. Leave out echo.", "echo"
            )
        for prompt, job in zip(prompts, Request(self.lm, prompts, **options).jobs, strict=True):
            job.max_tokens = query.max_tokens  # It may be 0, to score the prompt alone.
            text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            choices.append(TextChoice(job, tokenizer, text if query.echo else None))
        return choices

    def _submit(self, choices: Answers, http: HttpRequest) -> Updates:
        """Submits the jobs, which are cancelled when the client disconnects."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[tuple[int, Update]] = asyncio.Queue()

        def post(index: int, update: Update) -> None:
            loop.call_soon_threadsafe(queue.put_nowait, (index, update))

        async def watch() -> None:
            while (await http.receive())["type"] != "http.disconnect":
                pass
            for choice in choices:
                choice.job.cancel()

        async def updates() -> Updates:
            unfinished = len(choices)
            while unfinished:
                index, update = await queue.get()
                if update.is_last and not (job := choices[index].job).ended_by:
                    raise ApiError.of(job.error or ApiError(400, "The client has disconnected."))
                unfinished -= update.is_last
                yield index, update

        self.worker.submit({each.job: functools.partial(post, i) for i, each in enumerate(choices)})
        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)  # The loop keeps only a weak reference.
        watcher.add_done_callback(self._watchers.discard)
        return updates()


async def collect(updates: Updates, choices: int) -> list[Update]:
    """Waits for the jobs to end, and returns all of each one's output."""
    totals = [Update([], [], True) for _ in range(choices)]
    async for index, update in updates:
        totals[index].pieces.extend(update.pieces)
        totals[index].logprobs.extend(update.logprobs)
    return totals


async def _events(
    query: ChatQuery | TextQuery, head: Fields, choices: Answers, updates: Updates
) -> AsyncIterator[str]:
    def event(fields: Fields) -> str:
        return f"data: {to_json(fields)}\n\n"

    def piece(index: int, update: Update) -> str:
        return event(head | {"choices": [{"index": index} | choices[index].piece(update)]})

    has_usage = query.stream_options.include_usage
    head = head | ({"usage": None} if has_usage else {})
    try:
        async for index, update in updates:
            yield await run_in_threadpool(piece, index, update)
        if has_usage:
            yield event(head | {"choices": [], "usage": _usage(choices, query.n)})
    except ApiError as error:  # The status has been sent.
        yield event(error.body)
    yield "data: [DONE]\n\n"


def _usage(choices: Answers, n: int) -> Fields:
    prompts = [choice.job for choice in choices[::n]]
    prompt_tokens = sum(len(job.given) for job in prompts)
    new_tokens = sum(len(choice.job.ids) for choice in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": new_tokens,
        "total_tokens": prompt_tokens + new_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in prompts)},
    }
