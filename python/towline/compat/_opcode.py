"""The direction of a transfer, which both engines name and number alike."""

import enum


class TransferOpcode(enum.IntEnum):
    Read = 0
    Write = 1


Read, Write = TransferOpcode
