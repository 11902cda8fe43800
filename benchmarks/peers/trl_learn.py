"""TRL's side of the learning benchmark: GRPOTrainer, writing metrics.jsonl with the keys that Temper uses."""

import argparse
import json
import runpy
import time
from pathlib import Path

import target
import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

EPISODES_PER_STEP = 32


class StopAtTarget(TrainerCallback):
    """Logs each step and stops at the target. The clock starts once the model and the optimizer are ready."""

    def __init__(self, metrics: Path) -> None:
        self.metrics = metrics
        self.rewards: list[float] = []
        self.start = 0.0

    def on_train_begin(self, args, state, control, **kwargs):
        self.start = time.perf_counter()

    def on_log(self, args, state, control, logs, **kwargs):
        if "reward" not in logs:
            return
        self.rewards.append(logs["reward"])
        row = {
            "step": state.global_step,
            "elapsed_s": time.perf_counter() - self.start,
            "episodes": state.global_step * EPISODES_PER_STEP,
            "reward/mean": logs["reward"],
        }
        with self.metrics.open("a") as file:
            file.write(json.dumps(row) + "\n")
        if target.reached(self.rewards):
            control.should_training_stop = True


def make_config(args: argparse.Namespace) -> GRPOConfig:
    return GRPOConfig(
        output_dir=str(args.out),
        seed=args.seed,
        max_steps=args.steps,
        learning_rate=args.lr,
        lr_scheduler_type="constant",
        num_generations=args.group,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=EPISODES_PER_STEP // args.micro_batch,
        max_completion_length=16,
        temperature=1.0,
        use_cpu=args.device == "cpu",
        model_init_kwargs={"dtype": torch.bfloat16 if args.precision == "bf16" else torch.float32},
        bf16=args.precision == "autocast",
        optim="adamw_torch_fused",
        beta=0.0,  # no reference model
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        logging_steps=1,
        disable_tqdm=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("task", type=Path, help="a folder with train.jsonl and reward.py")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--micro-batch", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--group", type=int, required=True, help="rollouts of each prompt")
    parser.add_argument("--precision", choices=["bf16", "autocast", "fp32"], required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    rows = [json.loads(line) for line in (args.task / "train.jsonl").read_text().splitlines()]
    GRPOTrainer(
        args.model,
        reward_funcs=runpy.run_path(str(args.task / "reward.py"))["score"],
        args=make_config(args),
        train_dataset=Dataset.from_list(rows),
        callbacks=[StopAtTarget(args.out / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main()
