"""The ways to run a PyTorch model's step, and finding the fastest."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from experiments.speed import torch_objectives, torch_simulator
from experiments.speed.timing import DEVICE, DTYPES, in_turn, seconds
from jepa_readability.simulator import World

_FINAL_ROUNDS = 10
_GRAPHS = 25


class Variant(NamedTuple):
    dtype: str = "float32"
    attention: str = "fused"
    mode: str = "eager"

    def __str__(self) -> str:
        return " ".join(self)


def stepper(
    model: torch.nn.Module, variant: Variant, capturable: bool = False
) -> Callable[..., None]:
    """One whole update of `model` on a batch. Compiling is by block, which PyTorch advises."""
    # Past its limit, PyTorch would silently run a block eagerly.
    torch._dynamo.config.recompile_limit = 64
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    model.to(DEVICE)
    for block in (m for m in model.modules() if type(m).__name__.endswith("Block")):
        block.fused = variant.attention == "fused"
        if variant.mode == "compiled":
            block.compile(dynamic=None)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 2e-4, fused=True, capturable=capturable)

    def step(*batch: Any) -> None:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=variant.dtype == "bfloat16"):
            loss = model(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if hasattr(model, "target"):
            with torch.no_grad():
                target, online = ([*m.parameters()] for m in (model.target, model.online))
                torch._foreach_lerp_(target, online, 0.004)

    return step


def fastest(
    make: Callable[[], torch.nn.Module],
    trials: list[tuple],
    compiled: bool,
    dtypes: Sequence[str] = DTYPES,
) -> tuple[Variant, dict[str, float]]:
    """The quickest variant on the last trial batch, and every time. The others warm it up."""
    torch.compiler.reset()
    times: dict[Variant, float] = {}
    steps: dict[Variant, Callable] = {}

    def attempt(variant: Variant) -> float:
        step = steps[variant] = stepper(make(), variant)
        taken = [seconds(functools.partial(step, *batch)) for batch in trials + trials[-1:] * 2]
        return times.setdefault(variant, min(taken[-2:]))

    eager = itertools.starmap(Variant, itertools.product(dtypes, ("fused", "unfused")))
    best = min(eager, key=attempt)
    if compiled:
        finalists = best, best._replace(mode="compiled")
        attempt(finalists[1])
        # In turns, since the machine's speed can drift by more than they differ.
        rivals = {str(v): functools.partial(steps[v], *trials[-1]) for v in finalists}
        final = in_turn(rivals, _FINAL_ROUNDS)
        times |= {variant: final[str(variant)] for variant in finalists}
        best = min(finalists, key=times.__getitem__)
    return best, {str(v): time for v, time in times.items()}


def trial_batches(images: torch.Tensor, masks: list) -> list[tuple]:
    """Their sizes vary, so that PyTorch compiles for any size before it is timed."""
    most = 32 if DEVICE == "cpu" else 128
    sizes = zip((most // 2, most), masks, strict=False)
    return [(images[:n], images[-n:], seen[:n], hidden[:n]) for n, (seen, hidden) in sizes]


def tasks(
    objective: str, variant: Variant, particles: list, masks: list, steps: int
) -> dict[str, Callable[[], None]]:
    """`steps` steps of the model, and of the simulation that it would need."""
    step = stepper(torch_objectives.OBJECTIVES[objective](), variant)
    images, upcoming = torch_simulator.render(*particles, 1000, World()), itertools.cycle(masks)
    for batch in trial_batches(images, masks):
        step(*batch)
    needed = [x[: 128 if objective == "mae" else 256] for x in particles]

    def model() -> None:
        for _ in range(steps):
            step(*images.split(128), *next(upcoming))

    def simulation() -> None:
        for _ in range(steps):
            torch_simulator.render(*needed, 1000, World())

    return {"model": model, "simulation": simulation}


def replayed(
    objective: str, compiled: bool, images: torch.Tensor, masks: list, steps: int
) -> Callable[[], None]:
    """`steps` steps of the model from CUDA graphs, which spare it the wait for each launch.

    Each mask gets a graph of its own sizes, so PyTorch pays for neither padding nor copying.
    """
    variant = Variant("bfloat16", "fused", "compiled" if compiled else "eager")
    step = stepper(torch_objectives.OBJECTIVES[objective](), variant, capturable=True)
    stream, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    batches = [(*images.split(128), *pair) for pair in masks[:_GRAPHS]]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # Nothing may compile during a capture.
        for batch in trial_batches(images, masks) + batches:
            step(*batch)
    for batch in batches:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool, stream, capture_error_mode="thread_local"):
            step(*batch)
    # A graph keeps none of its inputs or weights alive.
    return functools.partial(_replay, graphs, steps, (step, batches))


def _replay(graphs: list, steps: int, _alive: tuple) -> None:
    for graph in itertools.islice(itertools.cycle(graphs), steps):
        graph.replay()
