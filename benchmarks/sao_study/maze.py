"""A maze of 10 to 100 rooms in a row, with an exit that opens to a code. The code is shown only at the start.

Each room has a sign and four doors. One door leads on, and the sign tells which, by a rule that the policy must learn.
A wrong door costs one of a few spare moves. A gauge shows roughly how many rooms and spare moves are left.
"""

import random
from math import isqrt

SHORTEST, LONGEST = 10, 100
DOORS = ["north", "east", "south", "west"]
SIGNS = [f"sign:{number}" for number in range(256)]
CODES = [f"code:{number}" for number in range(8)]
RIGHT_DOOR = dict(zip(SIGNS, random.Random("rule").choices(DOORS, k=len(SIGNS)), strict=True))
EXIT, REQUEST, RESUME, NOTHING = "exit", "summarize", "summary", "nothing"
GAUGES = [f"gauge:{rooms},{spare}" for rooms in range(15) for spare in range(12)]
WORDS = [*DOORS, *SIGNS, *CODES, EXIT, REQUEST, RESUME, NOTHING, *GAUGES]

CONTEXT, RESERVE, KEPT_TURNS = 104, 6, 2
"""A turn has 3 tokens, so a context holds about 30 turns."""
KNOWN_SIGNS, CARE, MEMORY = frozenset(SIGNS[:192]), 0.93, 0.7
"""The demonstrator knows three signs in four, and follows them this often. Its summary has the code this often."""


class Maze:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        low, high = SHORTEST**-0.5, LONGEST**-0.5
        self.rooms = round(self.rng.uniform(low, high) ** -2)  # The density falls as the power -1.5.
        self.spare = 1 + round(self.rooms * self.rng.uniform(0.08, 0.2))
        self.code, self.sign, self.reward = self.rng.choice(CODES), self.rng.choice(SIGNS), 0.0

    def prompt(self):
        return self.code + self._view()

    def act(self, words):
        """The next view, or None at the end."""
        if not self.rooms:
            self.reward = float(words == [self.code])
            return None
        if words == [RIGHT_DOOR[self.sign]]:
            self.rooms -= 1
        else:
            self.spare -= 1
            self.rng = random.Random(f"{self.rng.random()} {words}")  # Another door leads to other rooms.
        self.sign = self.rng.choice(SIGNS)
        return self._view() if self.spare >= 0 else None

    def _view(self):
        return f" {self.sign if self.rooms else EXIT} gauge:{isqrt(2 * self.rooms)},{isqrt(6 * self.spare)} "


def demonstrations(seed):
    """A careless walker's trip, whether it arrives or not. For each context, it yields views and replies in turn."""
    maze, rng = Maze(seed), random.Random(f"walker {seed}")
    if seed % 3:  # Trips of a few rooms teach it to look for the code.
        maze.rooms = rng.randint(1, 6)
    texts, code = [maze.prompt()], maze.code
    while True:
        if not maze.rooms:
            texts.append(rng.choice(CODES) if code == NOTHING else code)
        else:
            is_sure = maze.sign in KNOWN_SIGNS and rng.random() < CARE
            texts.append(RIGHT_DOOR[maze.sign] if is_sure else rng.choice(DOORS))
        if (view := maze.act(texts[-1:])) is None:
            yield texts
            return
        texts.append(view)
        if len(" ".join(texts).split()) > CONTEXT - RESERVE:
            code = code if rng.random() < MEMORY else NOTHING
            yield [*texts[:-1], view + REQUEST, code]
            texts = [" ".join([RESUME, code, *texts[-2 * KEPT_TURNS :]])]
