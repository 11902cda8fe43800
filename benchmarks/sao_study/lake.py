"""Cross a frozen lake to a corner. The policy never sees the map, only where each turn's moves took it."""

import random
from functools import cache
from itertools import product
from statistics import fmean

MAP = ["........", "...o..o.", ".o......", "....o..o", "..o.....", "o....o..", "...o....", ".....o.."]
SIZE, TURNS, MOVES_A_TURN = len(MAP), 5, 3
SLIP = 0.1
"""How often a move goes nowhere."""
HABITS = {"careful": 0.4, "straight": 0.3, "aimless": 0.3}
"""How often a demonstrated move follows the shortest safe way, heads for the goal over any hole, or is random."""
MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
CELLS = list(product(range(SIZE), repeat=2))
HOLES = {(row, column) for row, column in CELLS if MAP[row][column] == "o"}
GOALS = list(product((0, SIZE - 1), repeat=2))
WORDS = [
    *MOVES,
    *(f"turns:{left}" for left in range(1, TURNS + 1)),
    *(f"to:{row},{column}" for row, column in GOALS),
    *(f"at:{row},{column}" for row, column in CELLS),
]


def distance(cell, goal):
    return abs(cell[0] - goal[0]) + abs(cell[1] - goal[1])


def moved(cell, move):
    return tuple(min(SIZE - 1, max(0, at + by)) for at, by in zip(cell, MOVES[move], strict=True))


TRIPS = [(cell, goal) for goal in GOALS for cell in CELLS if cell not in HOLES and 5 <= distance(cell, goal) <= 10]


class Lake:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        (self.cell, self.goal), self.turns_left = self.rng.choice(TRIPS), TURNS

    @property
    def reward(self):
        return float(self.cell == self.goal)

    def prompt(self):
        return "turns:{} to:{},{} at:{},{}".format(self.turns_left, *self.goal, *self.cell)

    def act(self, moves):
        """The next view, or None at the end. Too many moves, or a word that is not one, waste the turn."""
        self.turns_left -= 1
        for move in moves if len(moves) <= MOVES_A_TURN and set(moves) <= set(MOVES) else ():
            if self.rng.random() >= SLIP:
                self.cell = moved(self.cell, move)
            if self.cell == self.goal or self.cell in HOLES:
                return None
        return self.prompt() if self.turns_left else None


@cache
def safe_distances(goal):
    """From each cell, by a way that goes round the holes."""
    distances, reached = {goal: 0}, [goal]
    for cell in reached:
        for neighbour in (moved(cell, move) for move in MOVES):
            if neighbour not in distances and neighbour not in HOLES:
                distances[neighbour] = distances[cell] + 1
                reached.append(neighbour)
    return distances


def _walkers_move(cell, goal, rng):
    habit = rng.choices(list(HABITS), list(HABITS.values()))[0]
    far = {move: distance(moved(cell, move), goal) for move in MOVES}
    if habit == "careful":
        far = {move: safe_distances(goal).get(moved(cell, move), len(CELLS)) for move in MOVES}
    return rng.choice([move for move in MOVES if habit == "aimless" or far[move] == min(far.values())])


def demonstrations(seed):
    """Yields a poor walker's trip, whether it arrives or not, as views and replies in turn."""
    lake, rng, texts = Lake(seed), random.Random(f"walker {seed}"), []
    view = lake.prompt()
    while view is not None:
        cell, moves = lake.cell, []
        for _ in range(MOVES_A_TURN):
            moves.append(_walkers_move(cell, lake.goal, rng))
            cell = moved(cell, moves[-1])
        texts += [view, " ".join(moves)]
        view = lake.act(moves)
    yield texts


def best_possible():
    """The mean reward of the best policy, by dynamic programming."""
    plans = [plan for length in range(MOVES_A_TURN + 1) for plan in product(MOVES, repeat=length)]

    @cache
    def value(cell, goal, turns_left, plan=()):
        if cell == goal or cell in HOLES:
            return float(cell == goal)
        if plan:
            stays, goes = (value(to, goal, turns_left, plan[1:]) for to in (cell, moved(cell, plan[0])))
            return SLIP * stays + (1 - SLIP) * goes
        return max(value(cell, goal, turns_left - 1, plan) for plan in plans) if turns_left else 0.0

    return fmean(value(cell, goal, TURNS) for cell, goal in TRIPS)
