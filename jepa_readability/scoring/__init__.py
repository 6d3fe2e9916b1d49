"""The core: arrays and objects in, one `Result` out. Nothing here sees a config or a flag."""
