"""Stopping runs, and comparing their folders."""

from temper import api


class Stop(Exception):
    pass


class StopAt(api.Listener):
    def __init__(self, step):
        self.step = step

    def stepped(self, row):
        if row["step"] == self.step:
            raise Stop


def without_times(rows):
    return [{key: value for key, value in row.items() if not key.endswith("_s")} for row in rows]


def weights(out):
    """The final model's, and the newest checkpoint's."""
    names = "final/model.safetensors", "checkpoints/*/trainer.safetensors"
    return [max(out.glob(name)).read_bytes() for name in names]


def assert_same_run(project, other):
    assert without_times(project.log("metrics")) == without_times(project.log("metrics", other))
    assert project.log("episodes") == project.log("episodes", other)
    assert weights(project.out) == weights(other)
