"""The APIs of other transfer engines, over Towline. docs/integrations/mooncake.md lists how they differ."""
