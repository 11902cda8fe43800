"""The environment of laptop.toml: three people's records, and one question about them."""

import random
import re

from temper.messages import Reply

MAX_WORDS = 7
VALUES = {
    "name": ["Ann", "Ben", "Cara", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivan", "Jill", "Kate", "Leo", "Mia", "Ned"],
    "age": [str(age) for age in range(18, 90)],
    "city": ["Berlin", "Cairo", "Delhi", "Dublin", "Lima", "London", "Madrid", "Oslo", "Paris", "Rome", "Tokyo"],
}
QUESTIONS = {"name": "Who lives in {city}?", "age": "How old is {name}?", "city": "Where does {name} live?"}


class Records:
    def __init__(self, seed: int) -> None:
        rng = random.Random(seed)
        drawn = [rng.sample(values, 3) for values in VALUES.values()]
        self.people = [dict(zip(VALUES, person, strict=True)) for person in zip(*drawn, strict=True)]
        self.subject, self.field = rng.choice(self.people), rng.choice(list(QUESTIONS))
        self.reply = ""

    async def reset(self) -> str:
        records = ["{name} is {age} and lives in {city}.".format(**person) for person in self.people]
        return " ".join([*records, QUESTIONS[self.field].format(**self.subject), "Answer briefly."])

    async def step(self, reply: Reply) -> None:
        """Returning None ends the episode. Text would be the user's next turn."""
        self.reply = reply.text

    async def score(self) -> float:
        """1 for a short reply that has the right value and neither rival."""
        said = set(re.findall(r"\w+", self.reply.lower()))
        named = [person for person in self.people if person[self.field].lower() in said]
        return float(named == [self.subject] and len(self.reply.split()) <= MAX_WORDS)
