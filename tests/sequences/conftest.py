import numpy as np
import pytest

import graphkit as C


@pytest.fixture
def float64():
    """Makes layers precise enough for finite differences."""
    with C.default_options(dtype=np.float64):
        yield
