from functools import cache

import pytest


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    from tests.images.models import save_model

    return cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))
