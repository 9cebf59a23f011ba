"""Replies that no tiny model writes, given token by token."""

import json

import tokenizers

from bitfold import models
from bitfold.models.generation import replies
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.transcripts import Transcript

from .checkpoints import byte_level_tokenizer

HARMONY_TOKENS = "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>"
GEMMA_TOKENS = '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>'
MISTRAL_TOKENS = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]"


def chat_tokenizer(template, specials=""):
    backend = tokenizers.Tokenizer.from_str(byte_level_tokenizer())
    backend.add_special_tokens(["</s>", *specials.split()])
    config = {"chat_template": template, "eos_token": "</s>", "bos_token": ""}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    return models.Tokenizer({name: text.encode() for name, text in files.items()})


def spelled(tokenizer, ids):
    return tokenizer._backend.decode(ids, skip_special_tokens=False)


def transcribe(tokenizer, reply, tools=None, prompt=(), stops=()):
    """Returns the pieces of a reply, which is a text or its ids."""
    reader = replies.ReplyReader.of(tokenizer, prompt, tools)
    transcript = Transcript(tokenizer, prompt, stops, reader)
    for id in tokenizer.encode(reply) if isinstance(reply, str) else reply:
        if not transcript.is_stopped:
            transcript.add(id)
    transcript.close()
    return transcript.pieces


def parts(message):
    """Returns the thinking, the answer, and each call's name and arguments."""
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"], calls


def recite(monkeypatch, script):
    """Makes every engine write these ids. Returns a list that receives the prompts."""
    prompts = []

    def run(engine, work, shape):
        [sequence] = work
        prompts.append(sequence.job.prompt.tolist())
        for token in script:
            if not sequence.job.is_over:
                engine._accept(sequence, token, None)

    monkeypatch.setattr(Engine, "_run", run)
    return prompts
