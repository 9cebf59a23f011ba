"""The server behind `bitfold serve`, which speaks OpenAI's API. It needs the extra `serve`."""
