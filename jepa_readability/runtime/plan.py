"""How a step is executed. No choice here changes a result, beyond rounding."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax

from jepa_readability.runtime.errors import require_choice, require_range


class Arithmetic(NamedTuple):
    """How the kernels compute. Sums, the residual stream and the loss stay in float32."""

    linear: str = "float32"  # What the operands of linear layers are rounded to.
    attention: str = "float32"  # Likewise for attention.
    fused: bool = False  # Whether attention goes to JAX's own kernel: cuDNN on a GPU.
    cpu: bool = True  # If not, what passes between kernels is rounded as their operands are.


arithmetic = jax.make_user_context(Arithmetic())
"""`with arithmetic(value):` applies to whatever is traced inside."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The defaults are an accelerator's. A size of 0 means the whole batch at once.

    Attributes:
      precision: of matrix products, `bfloat16` or `float32`.
      attention: `float32`; `plain`, in `precision`; or `fused`, which is cuDNN's on a GPU wherever
        that kernel applies, and `plain` elsewhere.
      render_chunk: images rendered at a time.
      microbatch: the most examples per gradient pass, if the objective allows splitting.
      seeds_per_device: the most seeds that one device trains at once.
      devices_per_seed: the most devices that split a seed's batch; 0 is any number.
      seeds_at_once: the most seeds that train side by side on one host; 0 is any number.
      steps_per_dispatch: the most steps between two visits of the host.
      deterministic: makes a GPU repeat its results bit for bit, as other devices do anyway.
        Attention is then never fused.
      kernels: `accelerator`, which passes activations on in `precision`, or `cpu`.
      resident_mb: the most stored images that each device holds. More stream from the host.
      renderer: `scatter`, `product` or `waves`, which suit a GPU, a TPU and a CPU.
    """

    precision: str = "bfloat16"
    attention: str = "plain"
    render_chunk: int = 0
    microbatch: int = 0
    seeds_per_device: int = 3
    steps_per_dispatch: int = 250
    deterministic: bool = False
    kernels: str = "accelerator"
    renderer: str = "scatter"
    resident_mb: int = 2048
    devices_per_seed: int = 0
    seeds_at_once: int = 0

    def __post_init__(self) -> None:
        require_choice("plan.precision", self.precision, ("bfloat16", "float32"))
        require_choice("plan.attention", self.attention, ("float32", "plain", "fused"))
        require_range("plan.render_chunk", self.render_chunk, 0, 65536)
        require_range("plan.microbatch", self.microbatch, 0, 65536)
        require_range("plan.seeds_per_device", self.seeds_per_device, 1, 1024)
        require_range("plan.devices_per_seed", self.devices_per_seed, 0, 65536)
        require_range("plan.seeds_at_once", self.seeds_at_once, 0, 65536)
        require_range("plan.steps_per_dispatch", self.steps_per_dispatch, 1, 100_000)
        require_range("plan.resident_mb", self.resident_mb, 0, 2**20)
        require_choice("plan.kernels", self.kernels, ("accelerator", "cpu"))
        require_choice("plan.renderer", self.renderer, ("scatter", "product", "waves"))

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in dataclasses.asdict(self).items())

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Sets the precision of whatever is traced inside, a user's own layers included."""
        attention = "float32" if self.attention == "float32" else self.precision
        # Under XLA's deterministic flags, a step with cuDNN's attention crashed on an H100.
        fused = self.attention == "fused" and not self.deterministic
        cpu = self.kernels == "cpu"
        others = "highest" if self.precision == "float32" else "bfloat16"
        with (
            arithmetic(Arithmetic(self.precision, attention, fused, cpu)),
            jax.default_matmul_precision(others),
        ):
            yield


def default_plan() -> Plan:
    """The plan that suits this machine. A CPU wants microbatches that fit its cache."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Plan(
            precision="bfloat16" if _cpu_has_bfloat16() else "float32",
            attention="float32",
            render_chunk=1,
            microbatch=2,
            seeds_per_device=1,
            steps_per_dispatch=5,
            kernels="cpu",
            renderer="waves",
            resident_mb=128,
            devices_per_seed=16,  # Each holds a copy of the stored images, in the same memory.
        )
    if device.platform == "tpu":
        return Plan(renderer="product")
    if not re.search("cuda|nvidia", device.client.platform_version, re.IGNORECASE):
        return Plan()
    # Cards before Ampere, such as Colab's T4, lack bfloat16, fused attention and much memory.
    recent = float(device.compute_capability) >= 8
    return Plan(attention="fused") if recent else Plan("float32", seeds_per_device=1)


def _cpu_has_bfloat16() -> bool:
    """Without these instructions, bfloat16 only adds conversions."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "avx512_bf16" in info.read_text()
