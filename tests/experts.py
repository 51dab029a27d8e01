"""Ways to read and to plant what an expert holds."""

from dataclasses import replace

import torch
from tiny import calibrated, clean


def expert(model, expert_id=1):
    return model._server.keeper.state.bank.get(expert_id)


def change(model, expert_id=1, **fields):
    model._server.change_bank(lambda bank: bank.with_expert(expert_id, replace(bank.get(expert_id), **fields)))


def plant(model, correction, expert_id=1, **tensors):
    state = expert(model, expert_id).state
    change(model, expert_id, state={**state, correction: {**state[correction], **tensors}})


def same_tensors(first, second):
    ours, theirs = ({(n, k): t for n, own in e.state.items() for k, t in own.items()} for e in (first, second))
    assert ours, "this expert has learnt nothing"
    return ours.keys() == theirs.keys() and all(torch.equal(tensor, theirs[key]) for key, tensor in ours.items())


def single(kind="vit", preset="default", **fields):
    """A wrapper whose one expert has seen nothing, and serves whatever comes next."""
    model = calibrated(kind, preset, **{"router": "single", "cfa": "off", "exposure": False, "guard": False} | fields)
    model(clean(1, 999))
    return model
