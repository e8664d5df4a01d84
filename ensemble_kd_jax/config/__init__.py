"""The config keys (`schema`), and how presets and overrides are loaded into a config (`loading`)."""
