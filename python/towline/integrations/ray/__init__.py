"""A tensor transport for Ray. docs/integrations/ray.md is its guide."""

from towline.integrations._settings import written_for

with written_for("ray", "2.61", hint="install that"):
    from towline.integrations.ray._transport import register

__all__ = ["register"]
