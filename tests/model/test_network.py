from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import lcm
from lcm.devices import resolve_device
from lcm.model.batch import encode
from lcm.model.inputs import inputs_of
from lcm.model.network import Gnn, Shape
from lcm.model.setting import Setting
from lcm.model.structure import structures_of

TOKENS = 20
MODELS = [nn.ReLU(), nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.Linear(30, 64))]


def inputs_for(model, batches=(2, 64)):
    graphs = [lcm.capture(model, (torch.empty(batch, 3, 32, 32),), device="h100") for batch in batches]
    setting = Setting(resolve_device("h100"), graphs[0].step)
    batch, _ = encode(structures_of(graphs, split=True), setting)
    rows = np.arange(len(batch.site_ops))
    return inputs_of(batch, rows, lambda tokens: [len(token) % TOKENS for token in tokens])


def random_network(inputs, scale=0.1):
    shape = Shape(inputs.ops["features"].shape[1], inputs.senders.shape[1], TOKENS, members=3, width=16)
    random = np.random.default_rng(0)
    return Gnn(
        shape, {name: random.normal(0, scale, size).astype("f4") for name, size in shape.sizes().items()}
    )


@pytest.mark.parametrize("model", MODELS)
def test_members_that_run_as_one_network_say_what_each_says_alone(model):
    inputs = inputs_for(model)
    network = random_network(inputs)
    together = network(inputs).time_ms
    np.testing.assert_allclose(together, [network.member(at)(inputs).time_ms[0] for at in range(3)], 1e-5)
    assert not np.allclose(*together[:2])


def test_no_weights_take_a_time_under_its_floor():
    inputs = inputs_for(MODELS[1])
    output = random_network(inputs, scale=5)(inputs)
    assert np.isfinite(output.time_ms).all()
    assert (output.time_ms >= output.floor_ms).all()
    assert (output.floor_ms >= inputs.ops["least_ms"][inputs.sites["op"], 0]).all()


def test_only_messages_tell_a_kernel_of_its_neighbours():
    def first_ms(last, messages):
        inputs = inputs_for(nn.Sequential(nn.Tanh(), last), [64])
        network = random_network(inputs, scale=0.5)
        network = Gnn(replace(network.shape, message_passing=messages), network.weights)
        return network(inputs).time_ms[0, 0].item()

    assert first_ms(nn.ReLU(), False) == pytest.approx(first_ms(nn.Linear(32, 4096), False), rel=1e-5)
    assert first_ms(nn.ReLU(), True) != pytest.approx(first_ms(nn.Linear(32, 4096), True), rel=1e-3)


def test_repeated_layers_are_computed_once():
    def sites(layers):
        return len(inputs_for(nn.Sequential(*[nn.Tanh(), nn.GELU()] * layers), [2]).sites["op"])

    assert sites(40) == sites(4)
