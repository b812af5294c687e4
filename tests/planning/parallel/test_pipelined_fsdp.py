import pytest
import torch
from torch import nn

import lcm
from lcm import planning


def test_a_pipelines_stage_gathers_its_weights_once_a_step():
    model = nn.Sequential(*(nn.Linear(8192, 8192, device="meta") for _ in range(8)))
    graph = lcm.capture(
        model, torch.empty(1024, 8192, device="meta"), device="h100", train=True, loss=torch.sum
    )

    def time_ms(microbatches, fsdp):
        plan = planning.Plan(data=2, pipeline=2, microbatches=microbatches, fsdp=fsdp)
        return planning.predict_plan(graph, plan=plan, device="h100", store=None).time_ms.value

    sharded, plain = (time_ms(12, fsdp) - time_ms(4, fsdp) for fsdp in (True, False))
    assert sharded == pytest.approx(plain, rel=0.01)
