"""A mixture of experts: choose for each token, gather each expert's tokens, two products, and a weighted sum."""

import math

import torch

from ray_omni.kernels.cpu.compiler import kernel
from ray_omni.kernels.cpu.linear import BLOCK_ROWS, GATED, Panels, linear, project
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.vectors import Floats, Int64s, address, at, ints_at, stack
from ray_omni.kernels.operands import Experts


@kernel
def _route(
    token: int, logits: Floats, chosen: Int64s, weights: Floats, routed: int, shared: int, top_k: int, renormalise: int
) -> bool:
    """Spoils `logits`. Even ones that are not numbers give experts that exist."""
    logits = at(logits, token * (routed + min(shared, 1)))
    chosen, weights = at(chosen, token * (top_k + shared)), at(weights, token * (top_k + shared))
    highest, whole = logits[0], 0.0
    for rank in range(top_k):
        best = 0
        for expert in range(routed):
            if logits[expert] > logits[best]:
                best = expert
        if rank == 0:
            highest = logits[best]
        chosen[rank], weights[rank], logits[best] = best, math.exp(logits[best] - highest), -math.inf
        whole += weights[rank]
    for expert in range(0 if renormalise else routed):
        whole += math.exp(logits[expert] - highest)
    for rank in range(top_k):
        weights[rank] /= whole
    for n in range(shared):
        chosen[top_k + n], weights[top_k + n] = routed + n, 1 / (1 + math.exp(-logits[routed]))
    return True


@kernel
def _group(task: int, chosen: Int64s, choices: int, experts: int, ends: Int64s, order: Int64s, groups: Int64s) -> bool:
    """Sorts the choices by expert into `order`. `groups` gets each busy expert, its start and its end, then zeros."""
    for expert in range(experts):
        ends[expert] = groups[3 * expert] = groups[3 * expert + 1] = groups[3 * expert + 2] = 0
    for choice in range(choices):
        ends[chosen[choice]] += 1
    start = 0
    for expert in range(experts):
        count, ends[expert] = ends[expert], start
        if count:
            groups[0], groups[1], groups[2] = expert, start, start + count
            groups, start = at(groups, 3), start + count
    for choice in range(choices):
        order[ends[chosen[choice]]] = choice
        ends[chosen[choice]] += 1
    return True


@kernel
def _project_groups(
    task: int,
    layer: Int64s,
    run: Int64s,
    x: Floats,
    out: Floats,
    order: Int64s,
    groups: Int64s,
    strips: int,
    inputs: int,
    outputs: int,
    choices_per_row: int,
    mode: int,
) -> bool:
    group = at(groups, 3 * (task // strips))
    sources, targets = ints_at(stack()), ints_at(stack())
    start = group[1]
    while start < group[2]:
        count = min(BLOCK_ROWS, group[2] - start)
        for n in range(count):
            choice = order[start + n]
            sources[n], targets[n] = (
                address(at(x, choice // choices_per_row * inputs)),
                address(at(out, choice * outputs)),
            )
        project(layer, group[0], task % strips, count, sources, targets, run, 1, mode)
        start += count
    return True


@kernel
def _combine(token: int, results: Floats, weights: Floats, out: Floats, taken: int, width: int) -> bool:
    out = at(out, token * width)
    for choice in range(token * taken, (token + 1) * taken):
        weight, result = weights[choice], at(results, choice * width)
        for n in range(width):
            out[n] += weight * result[n]
    return True


def mix(x: torch.Tensor, experts: Experts, add_to: torch.Tensor) -> torch.Tensor:
    (tokens, width), gate_up, down = x.shape, experts.mlp.gate_up, experts.mlp.down
    assert isinstance(gate_up, Panels) and isinstance(down, Panels)
    count, taken, inner = experts.routed + experts.shared, experts.top_k + experts.shared, down.inputs
    require(
        add_to.shape == x.shape and (gate_up.inputs, gate_up.outputs, down.outputs) == (width, 2 * inner, width),
        "experts",
    )
    require(gate_up.gated and len(gate_up.weight) == len(down.weight) == count, "experts")
    require(0 < experts.top_k <= experts.routed == experts.router.outputs - bool(experts.shared), "experts")
    choices = tokens * taken
    chosen, ends, order, groups = (empty(size, dtype=torch.int64) for size in (choices, count, choices, 3 * count))
    weights, settings = empty(choices), (experts.routed, experts.shared, experts.top_k, experts.renormalise)
    launch(_route, tokens, 16 * choices * count, linear(x, experts.router, None), chosen, weights, *settings)
    launch(_group, 1, 0, chosen, choices, count, ends, order, groups)
    busy = min(count, choices)
    for layer, outputs, choices_per_row, mode in (gate_up, inner, taken, GATED), (down, width, 1, 0):
        out, sizes = empty(choices, outputs), (layer.strips, layer.inputs, outputs, choices_per_row, mode)
        cost = layer.cost(max(choices, 4 * busy))
        launch(_project_groups, busy * layer.strips, cost, layer.description, layer.runs, x, out, order, groups, *sizes)
        x = out
    launch(_combine, tokens, 4 * choices * width, x, weights, add_to, taken, width)
    return add_to
