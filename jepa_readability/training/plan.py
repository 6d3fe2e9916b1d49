"""How a step is executed. No choice here changes a result, beyond rounding."""

import dataclasses

import jax

from jepa_readability.errors import require_choice, require_range

# Operands of matrix products are rounded to this; sums and everything else stay in float32.
_MATMUL_PRECISION = {"float32": "highest", "bfloat16": "BF16_BF16_F32"}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The defaults are an accelerator's. A size of 0 means the whole batch at once.

    Attributes:
      precision: of matrix products, `bfloat16` or `float32`.
      render_chunk: images rendered at a time.
      microbatch: the most examples per gradient pass, if the objective allows splitting.
      seeds_per_device: the most seeds that one device trains at once.
      steps_per_dispatch: the most steps between two visits of the host.
    """

    precision: str = "bfloat16"
    render_chunk: int = 0
    microbatch: int = 0
    seeds_per_device: int = 3
    steps_per_dispatch: int = 250

    def __post_init__(self) -> None:
        require_choice("plan.precision", self.precision, tuple(_MATMUL_PRECISION))
        require_range("plan.render_chunk", self.render_chunk, 0, 65536)
        require_range("plan.microbatch", self.microbatch, 0, 65536)
        require_range("plan.seeds_per_device", self.seeds_per_device, 1, 1024)
        require_range("plan.steps_per_dispatch", self.steps_per_dispatch, 1, 100_000)

    @property
    def matmul_precision(self) -> str:
        return _MATMUL_PRECISION[self.precision]


def default_plan() -> Plan:
    """The plan that suits this machine. A CPU wants pieces that fit its cache."""
    if jax.default_backend() != "cpu":
        return Plan()
    return Plan(
        precision="float32",
        render_chunk=1,
        microbatch=4,
        seeds_per_device=1,
        steps_per_dispatch=5,
    )
