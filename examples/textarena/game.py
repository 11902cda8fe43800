"""Any one-player game of TextArena (Guertler et al. 2025, MIT licence) as an environment."""

import textarena
from textarena.wrappers import ActionFormattingWrapper


class Game:
    def __init__(self, seed, name):
        # TextArena's other wrappers repeat the whole history in each observation, and a conversation already has it.
        self.game = ActionFormattingWrapper(textarena.make(f"{name}-raw"))
        self.seed, self.is_over = seed, False

    async def reset(self):
        self.game.reset(num_players=1, seed=self.seed)
        return self.news()

    async def step(self, reply):
        self.is_over, _ = self.game.step(reply.content)
        return None if self.is_over else self.news()

    async def score(self):
        """The game's own reward. A game that the context cut short has none, and earns 0."""
        return self.game.close()[0][0] if self.is_over else 0.0

    def news(self):
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)
