"""Collects the log in a process that pytest's `caplog` does not reach."""

import logging


class Recorder(logging.Handler):
    """Has the `messages` that these loggers give from now on."""

    def __init__(self, *names, level=logging.WARNING):
        super().__init__(level)
        self.messages = []
        for name in names:
            logging.getLogger(name).addHandler(self)

    def emit(self, record):
        self.messages.append(record.getMessage())
