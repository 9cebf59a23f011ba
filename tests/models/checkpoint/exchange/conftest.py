import pytest

from bitfold import models


@pytest.fixture(scope="session")
def int4_gguf(int4_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "int4.gguf"
    models.export_gguf(path, int4_folder)
    return path
