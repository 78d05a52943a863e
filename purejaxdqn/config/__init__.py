"""The settings: their declarations, presets, resolution, validation, parsing and formatting."""
