"""Openings of reviews. The held-out ones are about other things."""

import json
from pathlib import Path

OPENINGS = (
    "I thought the {} was",
    "Honestly, the {} is",
    "My review: this {} was",
    "In the end, the {} felt",
    "Our {} was",
    "That {} is",
)
SUBJECTS = {
    "train": "film book hotel meal concert game album museum flight course camera phone play tour garden service",
    "eval": "show lecture coffee beach laptop festival novel train room match dinner song bridge market story car",
}

for name, subjects in SUBJECTS.items():
    rows = [{"prompt": opening.format(subject)} for subject in subjects.split() for opening in OPENINGS]
    Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
