"""What travels, and where it lies at each end."""

from dataclasses import dataclass

import numpy as np

import towline
from support import KIB, MIB, pattern

# The memory that one player uses in one worker. Between operations all of it is canaries.
BAY = 8 * MIB
# Even, where every byte of a cargo is odd; and not the zero with which a data connection pads.
CANARY = 0xEE

_BYTES = pattern(2 * BAY)


def spoil(array):
    """Writes canaries from the end, which a copy that wrongly goes on has yet to reach."""
    for part in reversed(np.array_split(array, 8)):
        part[...] = CANARY


def strays(array):
    """How many bytes are not canaries."""
    flat = array.reshape(-1)
    return 0 if flat.min() == flat.max() == CANARY else int(np.count_nonzero(flat != CANARY))


@dataclass(frozen=True)
class Cargo:
    """A table of bytes that each process can work out for itself."""

    offset: int
    rows: int
    width: int

    @classmethod
    def draw(cls, random):
        least, most = random.choice([(KIB, 64 * KIB), (64 * KIB, 2 * MIB), (4 * MIB, BAY)])
        width = random.choice([4 * KIB, 32 * KIB] if most == BAY else [128, 4 * KIB])
        return cls(8 * random.randrange(BAY // 8), max(random.randint(least, most) // width, 1), width)

    @property
    def array(self):
        return _BYTES[self.offset :][: self.rows * self.width].reshape(self.rows, self.width)


@dataclass(frozen=True, eq=False)
class Place:
    """The rows of a bay that hold a table: the first ones, or scattered pages."""

    rows: np.ndarray
    width: int
    is_paged: bool

    @classmethod
    def draw(cls, random, shape):
        count, width = shape
        if random.random() < 0.6:
            return cls(np.arange(count), width, False)
        return cls(
            np.random.default_rng(random.getrandbits(32)).permutation(BAY // width)[:count], width, True
        )

    @property
    def nbytes(self):
        return len(self.rows) * self.width

    def data(self, bay):
        """As Towline takes it."""
        return towline.pages(self._grid(bay), self.rows) if self.is_paged else self.read(bay)

    def split(self):
        """Into a few rows, a few more, and the rest."""
        return [Place(rows, self.width, True) for rows in np.split(self.rows, [1, 4]) if len(rows)]

    def addresses(self, bay_address):
        return (bay_address + self.rows * self.width).astype(np.uint64)

    def read(self, bay):
        return self._grid(bay)[self._index]

    def write(self, bay, array):
        self._grid(bay)[self._index] = array

    def spoil(self, bay):
        grid = self._grid(bay)
        grid[self.rows[0], 0] = CANARY  # Or it would look partly filled meanwhile.
        if self.is_paged:
            grid[self.rows[::-1]] = CANARY
        else:
            spoil(self.read(bay))

    def is_partly_filled(self, bay):
        grid = self._grid(bay)
        return bool(grid[self.rows[0], 0] != CANARY and grid[self.rows[-1], -1] == CANARY)

    @property
    def _index(self):
        return self.rows if self.is_paged else slice(len(self.rows))

    def _grid(self, bay):
        return bay.reshape(-1, self.width)
