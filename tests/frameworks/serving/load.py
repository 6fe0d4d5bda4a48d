"""Steady requests whose right answers are known, and what becomes of each."""

import collections
import contextlib
import http.client
import itertools
import json
import random
import threading
import time

from harness import HOST

INTERVAL = 1.0
# A request that has no end by then is hung. The longest timeout of any connector here is 70 s.
DEADLINE = 80
_WORDS = "anchor barge canal donkey ferry harbour lantern meadow otter pebble rope willow".split()  # noqa: SIM905


def _prompt(word):
    """The answer lies in the first block, and the last block is the same in all."""
    filler = "The boat went slowly along the canal, past fields and under bridges. " * 3
    return f'The password is "{word}". {filler}As I said, the password is "'


class Load:
    def __init__(self, model, single, proxy):
        self.proxy, self._model = proxy, model
        self._expected = {word: self._ask(single, _prompt(word), DEADLINE) for word in _WORDS}
        if len(set(self._expected.values())) < len(_WORDS) / 2:
            raise ChildProcessError(f"the answers would not show a wrong cache: {self._expected}")
        self._words = itertools.cycle(_WORDS)
        self._outcomes, self._clients = [], []
        self._is_paused = self._is_aborting = False

    @contextlib.contextmanager
    def running(self):
        """A request starts at each interval, however many wait. At the end all have an outcome."""
        stopped = threading.Event()

        def send():
            while not stopped.wait(INTERVAL):
                if not self._is_paused:
                    self._clients.append(
                        threading.Thread(target=self._client, args=[next(self._words)], daemon=True)
                    )
                    self._clients[-1].start()

        sender = threading.Thread(target=send, daemon=True)
        sender.start()
        try:
            yield
        finally:
            stopped.set()
            sender.join()
        while self._clients:
            self._clients.pop().join()

    def paused(self):
        return self._setting("_is_paused")

    def aborting(self):
        """Meanwhile each client hangs up at a random moment. Those do not count as failed."""
        return self._setting("_is_aborting")

    def await_answer(self, since, patience):
        """The seconds until a request that has started `since` has its right answer, or None."""
        while time.monotonic() < since + patience:
            if ends := [
                end for start, end, outcome in self._outcomes if start >= since and outcome == "right"
            ]:
                return min(ends) - since
            time.sleep(0.1)
        return None

    def take_counts(self):
        outcomes, self._outcomes = self._outcomes, []
        return collections.Counter(outcome for _, _, outcome in outcomes)

    def ask_directly(self, server):
        self._ask(server, "Hello", 10)

    @contextlib.contextmanager
    def _setting(self, name):
        setattr(self, name, True)
        try:
            yield
        finally:
            setattr(self, name, False)

    def _client(self, word):
        started, aborts = time.monotonic(), self._is_aborting
        try:
            answer = self._ask(
                self.proxy, _prompt(word), random.uniform(0.01, INTERVAL) if aborts else DEADLINE
            )
            outcome = "right" if answer == self._expected[word] else "wrong"
        except TimeoutError:
            outcome = "aborted" if aborts else "hung"
        except OSError:
            outcome = "failed"
        self._outcomes.append((started, time.monotonic(), outcome))

    def _ask(self, server, prompt, timeout):
        """Raises OSError for anything but a whole answer."""
        body = {"model": self._model, "prompt": prompt, "max_tokens": 3, "temperature": 0}
        with contextlib.closing(http.client.HTTPConnection(HOST, server.port, timeout=timeout)) as connection:
            try:
                connection.request(
                    "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
                )
                (choice,) = json.load(connection.getresponse())["choices"]
            except (http.client.HTTPException, ValueError, KeyError) as error:
                raise OSError(f"no answer: {error!r}") from None
        if choice["finish_reason"] not in ("length", "stop"):
            raise OSError(f"the answer ended in {choice['finish_reason']}")
        return choice["text"]
