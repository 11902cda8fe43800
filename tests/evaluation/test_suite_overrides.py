"""Settings that are given for every suite."""

from temper.evaluation.suite_files import load_suites

RECIPE = """
model = "any/model"
rollout.compaction = { summary_tokens = 12, request = "List your guesses." }
rollout.template_options = { enable_thinking = false }

[[env]]
data = "rows.jsonl"
eval_data = "rows.jsonl"
reward = "exact"
"""


def test_one_key_of_an_inner_table_leaves_its_other_keys(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "answer": "b"}\n')
    (tmp_path / "recipe.toml").write_text(RECIPE)
    rollout = {"compaction": {"max_compactions": 1}, "template_options": {"style": "short"}}
    [suite], _ = load_suites(tmp_path / "recipe.toml", {"rollout": rollout}, ())
    compaction = suite.rollout.compaction
    assert (compaction.max_compactions, compaction.summary_tokens, compaction.request) == (1, 12, "List your guesses.")
    assert suite.rollout.template_options == {"enable_thinking": False, "style": "short"}
