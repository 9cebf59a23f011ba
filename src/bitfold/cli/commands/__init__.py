"""The commands: each parses its arguments, calls the library, and prints."""

import typer

from bitfold.cli.commands import (
    compression,
    demo,
    distillation,
    embedding,
    generation,
    inspection,
    plotting,
)

app = typer.Typer(
    help="Quantize language models and encoders to 2-8 bits, and run them faster.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command()(demo.demo)
app.command()(compression.quantize)
app.command()(distillation.tune)
app.command("eval")(inspection.evaluate)
app.command()(generation.generate)
app.command()(generation.chat)
app.command()(generation.serve)
app.command()(embedding.embed)
app.command()(inspection.bench)
app.command()(inspection.inspect)
app.command()(inspection.audit)
app.command()(plotting.plot)
app.command()(compression.export)
app.command()(inspection.info)
