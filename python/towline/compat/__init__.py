"""The APIs of other transfer engines, over Towline. docs/drop-in.md lists how they differ."""
