"""A store of encoder outputs that processes share, chosen by one URL. See docs/integrations/store.md."""

from towline.integrations.stores._namespace import Namespace
from towline.integrations.stores._store import SharedStore

__all__ = ["Namespace", "SharedStore"]
