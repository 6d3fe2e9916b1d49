"""The simulator's constants. Energies are in MeV and depths in radiation lengths."""

import dataclasses

from jepa_readability.runtime.errors import require, require_range


@dataclasses.dataclass(frozen=True)
class Material:
    """Lead, and the shower fits of Grindhammer and Peters (hep-ex/0001020).

    Each tuple holds the coefficients of one formula in `profiles.py`, in order of use.

    Examples:
      >>> world = jr.World(material=jr.simulator.Material(critical_energy=8.0))
      >>> world.material.atomic_number
      82.0
    """

    atomic_number: float = 82.0
    critical_energy: float = 7.43
    t_offset: float = -0.812
    t_sigma: tuple[float, ...] = (1.26, -1.4)
    alpha_mean: tuple[float, ...] = (0.81, 0.458, 2.26)
    alpha_sigma: tuple[float, ...] = (0.86, -0.58)
    correlation: tuple[float, ...] = (0.705, -0.023)
    core_radius: tuple[float, ...] = (0.0251, 0.00319, 0.1162, -0.000381)
    tail_radius: tuple[float, ...] = (0.659, -0.00309, 0.645, -2.59, 0.3585, 0.0421)
    core_weight: tuple[float, ...] = (2.632, -0.00094, 0.401, 0.00187, 1.313, -0.0686)

    def __post_init__(self) -> None:
        require_range("world.material.atomic_number", self.atomic_number, 1, 120)
        require(self.critical_energy > 0, "world.material.critical_energy must be positive.")
        for field in dataclasses.fields(self):
            if isinstance(field.default, tuple):
                require(
                    len(getattr(self, field.name)) == len(field.default),
                    f"world.material.{field.name} needs {len(field.default)} numbers.",
                )


@dataclasses.dataclass(frozen=True)
class World:
    """The calorimeter block and the jets that enter it. The defaults are Kakati's.

    Attributes:
      face: the side of the square front face, in the same unit as a shower's radius.
      depth: the block's depth, in radiation lengths.
      cells: cells along each side of the face.
      layers: layers in depth, which are the image's channels.
      axis_range: a jet's axis is uniform within ± this of the centre, in x and in y.
      spread: the standard deviation of its particles' positions about the axis.
      energy_min: the least total energy of a jet, in MeV.
      energy_max: the greatest.
      energy_index: the total's density falls as E^−index between them.
      particles_min: the fewest particles in a jet; their number is uniform.
      particles_max: the most, and the number of slots in `Events`.
      concentration: of the symmetric Dirichlet that shares out the energy.
      unit_energy: the cell energy that reads 1 in an image.
      constant_alpha: every particle's `Events.alpha` under the `constant` condition.
      constant_t_max: its `Events.t_max` there.
      material: what the block is made of.

    Examples:
      >>> jr.World(cells=32, layers=8).image_shape
      (32, 32, 8)
    """

    face: float = 10.0
    depth: float = 20.0
    cells: int = 64
    layers: int = 4
    axis_range: float = 3.0
    spread: float = 0.7
    energy_min: float = 1e5
    energy_max: float = 5e5
    energy_index: float = 2.0
    particles_min: int = 5
    particles_max: int = 20
    concentration: float = 5.0
    unit_energy: float = 5500.0
    constant_alpha: float = 4.456
    constant_t_max: float = 6.606
    material: Material = Material()

    def __post_init__(self) -> None:
        for name in ("face", "depth", "concentration", "unit_energy", "constant_t_max"):
            require_range(f"world.{name}", getattr(self, name), 1e-3, 10**9)
        require_range("world.cells", self.cells, 2, 1024)
        require_range("world.layers", self.layers, 1, 64)
        require_range("world.axis_range", self.axis_range, 0, self.face / 2)
        require_range("world.spread", self.spread, 0, self.face)
        require_range("world.energy_max", self.energy_max, 1, 10**9)
        require_range("world.energy_min", self.energy_min, 1, self.energy_max)
        require_range("world.energy_index", self.energy_index, -4, 4)
        require_range("world.particles_max", self.particles_max, 1, 1000)
        require_range("world.particles_min", self.particles_min, 1, self.particles_max)
        require(self.constant_alpha > 1, "world.constant_alpha must be above 1.")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.cells, self.cells, self.layers
