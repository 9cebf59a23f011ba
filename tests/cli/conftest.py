from ..models.checkpoints import folder, gpt2_folder, int4_folder, llama_folder  # noqa: F401
