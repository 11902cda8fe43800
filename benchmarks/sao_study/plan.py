"""Which runs make up the study, and where their results are kept."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sao_study import runner
from sao_study.arms import ARMS, Setting
from sao_study.cold_start import cold_start
from sao_study.tasks import Task

from temper.errors import InputError
from temper.files import replacing_file
from temper.seeds import derive_seed

SEARCH_SEEDS = (100, 101)
"""No reported run has these, so a lucky search does not flatter an arm."""
EARLIER_SEED, EARLIER_STEPS = 200, 20
"""A pre-trained critic learns from so many batches of the cold-started model."""
DESIGN = ("*.toml", "arms.py", "cold_start.py", "gap.py", "lake.py", "maze.py", "runner.py", "switches.py", "tasks.py")
"""The files that decide what a run does."""


class Run(NamedTuple):
    arm: str
    setting: Setting
    seed: int
    steps: int
    out: Path

    @property
    def file(self) -> Path:
        name = "-".join([*(one.partition(".")[2] for one in self.setting), f"steps={self.steps}", f"seed={self.seed}"])
        return self.out / self.arm / f"{name}.json"

    def rows(self) -> list[dict[str, float]]:
        return json.loads(self.file.read_text())

    def train(self, overrides: Sequence[str] = ()) -> None:
        """A run takes about a minute, so one that was stopped starts again."""
        arm = ARMS[self.arm]
        settings = [f"model={model(self.out, arm.task)}", f"seed={self.seed}", f"steps={self.steps}", *self.setting]
        settings += [f"critic.pretrain_on={_earlier(self.out, arm.task)}"] * arm.pretrains
        checks = [round(share * self.steps) for share in arm.critic_shares if self.seed not in SEARCH_SEEDS]
        with TemporaryDirectory() as folder:
            rows = runner.train(arm, [*settings, *overrides], Path(folder), checks)
        self.file.parent.mkdir(exist_ok=True)
        with replacing_file(self.file) as file:
            json.dump(rows, file)


@dataclass(frozen=True)
class Plan:
    out: Path
    arms: Sequence[str] = tuple(ARMS)
    steps: int | None = None
    """In place of each task's own."""
    seeds: int | None = None
    """In place of each arm's own number."""

    @property
    def searched(self) -> list[str]:
        return [name for name in dict.fromkeys(ARMS[arm].tuned_as or arm for arm in self.arms) if ARMS[name].search]

    def trials(self, arm: str, setting: Setting) -> list[Run]:
        return [self._run(arm, setting, seed) for seed in SEARCH_SEEDS]

    def search(self) -> list[Run]:
        return [run for arm in self.searched for setting in ARMS[arm].search for run in self.trials(arm, setting)]

    def score(self, arm: str, setting: Setting) -> float:
        """The mean reward over whole runs, which favours learning both early and well."""
        return fmean(row["reward/mean"] for run in self.trials(arm, setting) for row in run.rows())

    def best(self, arm: str) -> Setting:
        arm = ARMS[arm].tuned_as or arm
        return max(ARMS[arm].search, key=lambda setting: self.score(arm, setting), default=())

    def runs(self) -> list[Run]:
        """Once the search is done. They come seed by seed."""
        runs = [
            self._run(arm, self.best(arm), seed) for arm in self.arms for seed in range(self.seeds or ARMS[arm].seeds)
        ]
        return sorted(runs, key=lambda run: run.seed)

    def carry_out(self, train_all: Callable[[Sequence[Run]], None]) -> None:
        self._check_design()
        for arm in map(ARMS.__getitem__, self.arms):
            if not model(self.out, arm.task).exists():
                cold_start(arm.task, self.out / f"cold-start-{arm.task.name}")
            if arm.pretrains:
                self._sample_earlier_episodes(arm.task)
        train_all([run for run in self.search() if not run.file.exists()])
        train_all([run for run in self.runs() if not run.file.exists()])

    def _check_design(self) -> None:
        """Finished runs are never trained again, so runs from before and after an edit must not share a folder."""
        files = sorted(file for pattern in DESIGN for file in Path(__file__).parent.glob(pattern))
        design, record = str(derive_seed(*(file.read_text() for file in files))), self.out / "design.txt"
        if record.exists() and record.read_text() != design:
            raise InputError(f"a task or an arm has changed since the runs in {self.out} began. Give another --out")
        self.out.mkdir(parents=True, exist_ok=True)
        with replacing_file(record) as file:
            file.write(design)

    def _run(self, arm: str, setting: Setting, seed: int) -> Run:
        return Run(arm, setting, seed, self.steps or ARMS[arm].task.steps, self.out)

    def _sample_earlier_episodes(self, task: Task) -> None:
        """All steps but the last are a warm-up, so one policy samples every episode."""
        if not (file := _earlier(self.out, task)).exists():
            steps = min(EARLIER_STEPS, self.steps or EARLIER_STEPS)
            settings = [f"model={model(self.out, task)}", f"seed={EARLIER_SEED}", "store_episodes=true"]
            settings += [f"steps={steps}", f"critic.warmup_steps={steps - 1}"]
            with TemporaryDirectory(dir=self.out) as folder:
                runner.train(ARMS["sao"], settings, Path(folder))
                Path(folder, "episodes.jsonl").rename(file)


def model(out: Path, task: Task) -> Path:
    return out / f"cold-start-{task.name}" / "sft" / "final"


def _earlier(out: Path, task: Task) -> Path:
    return out / f"earlier-{task.name}.jsonl"
