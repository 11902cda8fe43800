"""Where a run's metrics go besides its folder."""

from temper.settings import Settings


class TrackersConfig(Settings):
    pass
