import pytest

import lcm
from tests.planning.programs import make_decoder, training_step


@pytest.fixture(scope="session")
def decoder():
    return make_decoder


@pytest.fixture(scope="session")
def h100():
    return lcm.Predictor(device="h100", store=None)


@pytest.fixture(scope="session")
def step():
    return training_step()
