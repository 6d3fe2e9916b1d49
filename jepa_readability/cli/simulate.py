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
    "preset": ("paper", "Whose world: tour, quick, desk or paper."),
}


def execute(values: flags.FlagValues, _: list[str], overrides: dict[str, str]) -> None:
    require(values.out, "Name the file to write with --out=FILE.npz.")
    other = [key for key in overrides if not key.startswith("world.")]
    require(not other, f"`simulate` takes only --config.world.KEY, not {', '.join(other)}.")

    from jepa_readability.data.showers import simulate, write_events
    from jepa_readability.runtime import devices
    from jepa_readability.runtime.plan import default_plan
    from jepa_readability.study.choices import EVENT_KEYS, Choices, partial_setting

    devices.set_up()
    choices = Choices.create(values.preset, overrides, {})
    choices.use(*EVENT_KEYS)
    choices.refuse_rest("these events")
    world = partial_setting(choices.config, "world.").world
    devices.announce(f"renderer={default_plan().renderer}")
    # Opened first, so that a bad path is found before the work.
    with replacing(local_path(values.out)) as file:
        events = simulate(values.events, values.spots, values.seed, world)
        write_events(file, events, world, values.spots)
    print(f"Wrote {values.events:,} events of shape {world.image_shape} to {values.out}")
