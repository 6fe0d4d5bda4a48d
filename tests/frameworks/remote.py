"""An object in another process, which a test can command and kill."""

import multiprocessing
import os
import pkgutil
import traceback

from harness import PATIENCE

_CONTEXT = multiprocessing.get_context("forkserver")


class Remote:
    """Constructs `driver`, given as "module:Class". Its methods are called as if it were here.

    Between calls, the driver's `work` is repeated for as long as it returns true.
    """

    context = _CONTEXT

    def __init__(self, driver, *arguments, environment=(), **keywords):
        # All processes are forked from one, so that the framework is imported only once.
        _CONTEXT.set_forkserver_preload([driver.partition(":")[0]])
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = self.context.Process(
            target=_serve, args=(theirs, driver, environment, arguments, keywords)
        )
        self._process.start()
        theirs.close()

    def __getattr__(self, name):
        return lambda *arguments, **keywords: self.begin(name, *arguments, **keywords)()

    def begin(self, name, /, *arguments, **keywords):
        """Starts a call, and gives a function that waits for its result."""
        self._pipe.send((name, arguments, keywords))

        def result():
            assert self._pipe.poll(PATIENCE), f"{name} does not return"
            answer, failure = self._pipe.recv()
            if failure:
                raise RuntimeError(failure)
            return answer

        return result

    def ready(self):
        """Waits for the construction, which runs in the background so that several overlap."""
        self.__getattr__("__repr__")()

    def finish(self):
        """Closes the driver, and gives the process's exit status."""
        self.close()
        self._process.join(PATIENCE)
        return self._process.exitcode

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, driver, environment, arguments, keywords):
    os.environ.update(environment)
    try:
        target = pkgutil.resolve_name(driver)(*arguments, **keywords)
        work = getattr(target, "work", lambda: False)
        name = None
        while name != "close":
            while work() and not pipe.poll(0.002):
                pass
            name, arguments, keywords = pipe.recv()
            pipe.send(_outcome(getattr(target, name), arguments, keywords))
    except Exception:
        # It answers the next call, as the forked processes' output is not that of the current test.
        pipe.send((None, traceback.format_exc()))
        pipe.recv()
        raise


def _outcome(method, arguments, keywords):
    try:
        return method(*arguments, **keywords), None
    except Exception:
        return None, traceback.format_exc()
