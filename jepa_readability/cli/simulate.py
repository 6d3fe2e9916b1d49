"""Writes events: `image` (events, x, y, layer); each particle's `mask`, `xy`, `energy`, `z`,
`alpha` and `t_max`; and two numbers, the block's width `face` and the graininess `spots`.

--config.world.KEY=VALUE changes a constant of the simulator.

example:
  jepa-readability simulate --events=12000 --spots=1000 --out=events.npz
"""

from absl import flags

from jepa_readability.cli import options
from jepa_readability.runtime.errors import require
from jepa_readability.runtime.files import local_path, replacing

CONFIGURABLE = True
FLAGS: options.Flags = {
    "out": (str, "The .npz file to write. Required."),
    "events": (12_000, "How many events."),
    "spots": (1000, "Spots per particle and layer."),
    "seed": (0, "0 gives the events that `run` probes."),
    "preset": ("paper", "Whose world: tour, gap, quick, desk or paper."),
}


def execute(values: flags.FlagValues, _: list[str], overrides: dict[str, str]) -> None:
    require(values.out, "Name the file to write with --out=FILE.npz.")
    from jepa_readability.runtime import devices
    from jepa_readability.runtime.config import nest, refuse_unused
    from jepa_readability.showers.setting import EVENT_KEYS, ShowerSetting
    from jepa_readability.showers.source import simulate, write_events
    from jepa_readability.study.resolving import resolve

    devices.set_up()
    setting = ShowerSetting("events", nest(resolve(ShowerSetting, values.preset, {}, overrides)))
    refuse_unused([f"--config.{key}" for key in overrides if key not in EVENT_KEYS], "these events")
    world = setting.world
    devices.announce(f"renderer={setting.plan.renderer}")
    # Opened first, so that a bad path is found before the work.
    with replacing(local_path(values.out)) as file:
        events = simulate(values.events, values.spots, values.seed, world)
        write_events(file, events, world, values.spots)
    print(f"Wrote {values.events:,} events of shape {world.image_shape} to {values.out}")
