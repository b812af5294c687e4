"""Programs for the tests of planning."""

import torch
from torch import nn
from torch.nn import functional as F

import lcm


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        y = self.first_norm(x)
        q, k, v = (
            f(y).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


class Decoder(nn.Module):
    def __init__(self, depth=4, width=2048, heads=16, vocabulary=4096):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids):
        return F.cross_entropy(self.head(self.blocks(self.embed(ids))).flatten(0, 1), ids.flatten())


def make_decoder(batch=4, seq=1024, **sizes):
    with torch.device("meta"):
        return Decoder(**sizes), (torch.zeros(batch, seq, dtype=torch.int64),)


def training_step():
    return lcm.capture(*make_decoder(), device="h100", train=True, optimizer="adamw", autocast=torch.bfloat16)


def square(size, device="meta"):
    return torch.mm, (torch.ones(size, size, device=device),) * 2
