"""Trains settings over seeds, probes them, and writes results.csv and report.html.

Running the same command again resumes it. --config.KEY=VALUE changes any config key.

example:
  jepa-readability run --preset=desk --settings=simclr_shared,mae_singleview --seeds=1,2 \\
      --config.train.steps=2000 --workdir=runs/mine
"""

from absl import flags

from jepa_readability.errors import require

ARGUMENTS = 0
CONFIGURABLE = True


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "The study's folder. Required.", values)
    flags.DEFINE_string("preset", None, "The scale: quick (the default), desk or paper.", values)
    flags.DEFINE_list("settings", None, "What to train; see --list. By default, three.", values)
    flags.DEFINE_list("seeds", None, "Training seeds. By default, the preset's.", values)
    flags.DEFINE_string("config", None, "A Python file that defines get_config().", values)
    flags.DEFINE_integer("stop_at", None, "Stop at this step; schedules stay.", flag_values=values)
    flags.DEFINE_list("stages", "train,measure,report", "The stages to run.", values)
    flags.DEFINE_bool("list", False, "List the settings and config keys, and exit.", values)


def execute(values: flags.FlagValues, _: list[str], overrides: dict[str, str]) -> None:
    require(values.workdir or values.list, "Name the study's folder with --workdir=DIR.")
    from jepa_readability.cli.report import print_results
    from jepa_readability.study.catalogue import SETTINGS
    from jepa_readability.study.running import run
    from jepa_readability.study.sweep import make_sweep

    if values.list:
        first = make_sweep(values.preset, values.settings, None, values.config, overrides).settings[
            0
        ]
        print("settings:", *SETTINGS, sep="\n  ")
        lines = (f"{key} = {value}" for key, value in first.config.items())
        print(f"\nconfig keys, as {first.name} has them:", *lines, sep="\n  ")
        return
    run(
        values.workdir,
        preset=values.preset,
        settings=values.settings,
        seeds=values.seeds,
        config=values.config,
        overrides=overrides,
        stop_at=values.stop_at,
        stages=values.stages,
    )
    failures = print_results(values.workdir, "report" in values.stages)
    require(not failures, f"{failures} of the runs failed. Try a lower train.learning_rate.")
