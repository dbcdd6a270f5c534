"""Divides a run's time among the functions that it calls."""

import time
from collections import Counter


class Stopwatch:
    """Time goes to the innermost function that is watched, so the parts add up. It is for one thread."""

    def __init__(self):
        self.seconds, self._labels, self._since = Counter(), [None], 0.0

    def _charge(self):
        now = time.perf_counter()
        if self._labels[-1]:
            self.seconds[self._labels[-1]] += now - self._since
        self._since = now

    def watched(self, label, function):
        def timed(*args, **kwargs):
            self._charge()
            self._labels.append(label)
            try:
                return function(*args, **kwargs)
            finally:
                self._charge()
                self._labels.pop()

        return timed

    def watch(self, label, owner, name):
        setattr(owner, name, self.watched(label, getattr(owner, name)))
