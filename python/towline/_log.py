"""Towline's log in a program that has not set up logging for it."""

import logging
import sys


class _Fallback(logging.Handler):
    """Python's `lastResort`, but with the time, level and name. It yields to any handler of the program's."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            if any(handler is not self for handler in logger.handlers):
                return
            logger = logger.parent if logger.propagate else None
        try:
            if sys.stderr is not None and logging.lastResort is not None:
                sys.stderr.write(f"{self.format(record)}\n")
                sys.stderr.flush()
        except Exception:
            self.handleError(record)


def install_fallback() -> None:
    logging.getLogger("towline").addHandler(_Fallback())


def notice(name: str, message: str) -> None:
    """Logs at INFO, and shows at Python's default level too. A level set on Towline's loggers decides."""
    logger = logging.getLogger(name)
    is_unset = not (logger.level or logging.getLogger("towline").level)
    if is_unset and logger.getEffectiveLevel() == logging.WARNING:
        logger.setLevel(logging.INFO)
    logger.info("%s", message)
