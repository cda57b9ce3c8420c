"""A mixture of experts: route each token, group the tokens by expert, run each expert's MLP, and sum the results.

A choice is one of a token's experts. The choices of all tokens are numbered in one run, token by token.
"""

import math

import torch

from ray_omni.kernels.cpu.compiler import Kernel, kernel
from ray_omni.kernels.cpu.inputs import as_multiplied
from ray_omni.kernels.cpu.linear import BLOCK_ROWS, GATED, linear, project
from ray_omni.kernels.cpu.panels import Panels
from ray_omni.kernels.cpu.program import empty, launch, require
from ray_omni.kernels.cpu.vectors import Floats, Int64s, address, at, ints_at, stack
from ray_omni.kernels.operands import Experts


@kernel
def _route(
    token: int, logits: Floats, chosen: Int64s, weights: Floats, routed: int, shared: int, top_k: int, renormalise: int
) -> bool:
    """Choose one token's experts and their weights. It overwrites `logits`, and picks real experts even from NaNs."""
    logits = at(logits, token * (routed + min(shared, 1)))
    chosen = at(chosen, token * (top_k + shared))
    weights = at(weights, token * (top_k + shared))
    highest = logits[0]
    total_weight = 0.0
    for rank in range(top_k):
        best = 0
        for expert in range(routed):
            if logits[expert] > logits[best]:
                best = expert
        if rank == 0:
            highest = logits[best]
        chosen[rank] = best
        weights[rank] = math.exp(logits[best] - highest)
        logits[best] = -math.inf
        total_weight += weights[rank]
    if not renormalise:
        # The softmax is then over the experts that were not chosen too.
        for expert in range(routed):
            total_weight += math.exp(logits[expert] - highest)
    for rank in range(top_k):
        weights[rank] /= total_weight
    # The shared experts have one gate, whose logit follows those of the routed experts.
    for n in range(shared):
        chosen[top_k + n] = routed + n
        weights[top_k + n] = 1 / (1 + math.exp(-logits[routed]))
    return True


@kernel
def _group(task: int, chosen: Int64s, choices: int, experts: int, ends: Int64s, order: Int64s, groups: Int64s) -> bool:
    """Sort the choices by expert into `order`, with a counting sort.

    For each expert that has any, `groups` gets three numbers: the expert, and its start and end in `order`.
    The rest of `groups` is zeros, which are empty groups.
    """
    for expert in range(experts):
        ends[expert] = 0
        groups[3 * expert] = 0
        groups[3 * expert + 1] = 0
        groups[3 * expert + 2] = 0
    for choice in range(choices):
        ends[chosen[choice]] += 1
    start = 0
    for expert in range(experts):
        count = ends[expert]
        ends[expert] = start
        if count:
            groups[0] = expert
            groups[1] = start
            groups[2] = start + count
            groups = at(groups, 3)
            start = start + count
    for choice in range(choices):
        order[ends[chosen[choice]]] = choice
        ends[chosen[choice]] += 1
    return True


# It takes seconds to compile and few models use it, so that is left to the warm-up of an engine with experts.
@Kernel
def _project_groups(
    task: int,
    layer: Int64s,
    runs: Int64s,
    run_count: int,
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
    """Multiply the rows of one group by one strip of its expert's weights."""
    group = at(groups, 3 * (task // strips))
    sources = ints_at(stack())
    targets = ints_at(stack())
    start = group[1]
    while start < group[2]:
        count = min(BLOCK_ROWS, group[2] - start)
        for n in range(count):
            choice = order[start + n]
            sources[n] = address(at(x, choice // choices_per_row * inputs))
            targets[n] = address(at(out, choice * outputs))
        project(layer, group[0], task % strips, count, sources, targets, runs, run_count, mode)
        start += count
    return True


@kernel
def _combine(token: int, results: Floats, weights: Floats, out: Floats, taken: int, width: int) -> bool:
    """Add the weighted results of one token's experts to its row of `out`."""
    out = at(out, token * width)
    for choice in range(token * taken, (token + 1) * taken):
        weight = weights[choice]
        result = at(results, choice * width)
        for n in range(width):
            out[n] += weight * result[n]
    return True


def mix(x: torch.Tensor, experts: Experts, add_to: torch.Tensor) -> torch.Tensor:
    tokens, width = x.shape
    gate_up = experts.mlp.gate_up
    down = experts.mlp.down
    assert isinstance(gate_up, Panels) and isinstance(down, Panels)
    count = experts.routed + experts.shared
    require(add_to.shape == x.shape and gate_up.inputs == down.outputs == width, "experts")
    require(gate_up.gated and gate_up.width == down.inputs, "experts")
    require(len(gate_up.weight) == len(down.weight) == count, "experts")
    require(0 < experts.top_k <= experts.routed == experts.router.outputs - bool(experts.shared), "experts")

    choices_per_token = experts.top_k + experts.shared
    choices = tokens * choices_per_token
    chosen = empty(choices, dtype=torch.int64)
    weights = empty(choices)
    settings = (experts.routed, experts.shared, experts.top_k, experts.renormalise)
    launch(_route, tokens, 16 * choices * count, linear(x, experts.router, None), chosen, weights, *settings)

    ends = empty(count, dtype=torch.int64)
    order = empty(choices, dtype=torch.int64)
    groups = empty(3 * count, dtype=torch.int64)
    launch(_group, 1, 0, chosen, choices, count, ends, order, groups)

    hidden = _project(x, gate_up, order, groups, choices_per_token, GATED)
    results = _project(hidden, down, order, groups, 1, 0)
    launch(_combine, tokens, 4 * choices * width, results, weights, add_to, choices_per_token, width)
    return add_to


def _project(
    x: torch.Tensor, layer: Panels, order: torch.Tensor, groups: torch.Tensor, choices_per_row: int, mode: int
) -> torch.Tensor:
    """Apply each choice's expert to its row of `x`, and return a row for each choice."""
    choices = len(order)
    most_groups = min(len(layer.weight), choices)
    out = empty(choices, layer.width)
    x = as_multiplied(x, layer.quantization)
    sizes = (layer.strips, x.shape[1], layer.width, choices_per_row, mode)
    cost = layer.cost(max(choices, 4 * most_groups))
    tasks = most_groups * layer.strips
    launch(_project_groups, tasks, cost, layer.description, layer.runs, len(layer.runs), x, out, order, groups, *sizes)
    return out
