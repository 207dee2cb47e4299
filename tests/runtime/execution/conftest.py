import json
from itertools import count

import pytest


@pytest.fixture
def doppler(shared_data):
    return shared_data.parent / "specs/doppler"


@pytest.fixture
def saved(tmp_path):
    """Writes a document as JSON, and returns its path."""
    numbers = count()

    def write(document):
        path = tmp_path / f"{next(numbers)}.json"
        path.write_text(json.dumps(document))
        return path

    return write
