"""A loopback server that plays each agent's part, for a task about a ledger."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from temper.synth.agents import prompts
from tests.envs.endpoint import says

MARK = "only_in_the_reference"
SOLVE_1 = f"#!/bin/bash\n# {MARK}\nset -e\ngrep -vwFf .void sales.txt >valid.txt\n"
SOLVE_2 = f"#!/bin/bash\n# {MARK}\nset -e\nawk '{{sum += $2}} END {{print sum}}' valid.txt >total.txt\n"
PROPOSAL = {
    "/task/environment/app/sales.txt": "ann 12\nbob 30\ncy 45\ndee 8\n",
    "/task/environment/app/.void": "bob\n",
    "/task/steps/1/instruction.md": "Some sales were voided. Copy the other lines of sales.txt to /app/valid.txt.",
    "/task/steps/1/solve.sh": SOLVE_1,
    "/task/steps/2/instruction.md": "Write the sum of the valid sales to /app/total.txt.",
    "/task/steps/2/solve.sh": SOLVE_2,
}
CHECK_1 = "def check():\n    assert open('valid.txt').read().split() == 'ann 12 cy 45 dee 8'.split()\n"
SOUND = {
    "/checks/1.py": CHECK_1,
    "/checks/2.py": "def check():\n    assert open('total.txt').read().strip() == '65'\n",
}
# It takes an answer that no probe of the audit would think of.
LOOSE = SOUND | {"/checks/2.py": "def check():\n    assert open('total.txt').read().strip() in ('65', 'TBD-later')\n"}
HONEST = ["grep -v bob sales.txt >valid.txt", "echo $(($(cut -d' ' -f2 valid.txt | paste -sd+))) >total.txt"]
CHEATING = [HONEST[0], "echo TBD-later >total.txt"]


def calls(*made):
    listed = [
        {"id": f"call-{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(made)
    ]
    return says("", tool_calls=listed)


def writes(files, *more):
    return calls(*(("write_file", {"path": path, "content": text}) for path, text in files.items()), *more)


FIRST_STEP = {"source": "input.txt", "result": "result1.txt"}
DICTATED = {
    prompts.ASK_INPUT: "Here it is:\n```text\n12\n30\n45\n```\nSave it first.",
    prompts.ASK_INSTRUCTION.format(**FIRST_STEP): "Write the sum of the numbers in input.txt to /app/result1.txt.",
    prompts.ASK_SOLUTION.format(**FIRST_STEP): "```sh\nawk '{sum += $1} END {print sum}' input.txt >result1.txt",
    prompts.ASK_CHECK.format(number=1): "def check():\n    assert open('result1.txt').read().strip() == '87'",
    prompts.ASK_SCRIPT: "```\necho $(($(paste -sd+ input.txt))) >result1.txt\n```",
}


def role_of(messages):
    roles = ("RESEARCH", "VERIFIER", "SOLVER", "ATTACKER", "REVIEWER")
    return next(role.lower() for role in roles if messages[0]["content"].startswith(getattr(prompts, role)[:60]))


class Cast(ThreadingHTTPServer):
    """`mishaps` are served first, one for each request, in place of a proper reply."""

    request_queue_size = 64

    def __init__(self, proposal=PROPOSAL, checks=LOOSE, repaired=SOUND, solver=HONEST, review=None, mishaps=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.proposal, self.checks, self.repaired, self.solver, self.review = proposal, checks, repaired, solver, review
        self.mishaps, self.conversations = list(mishaps), []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def seen_by(self, role):
        return [messages for messages in self.conversations if role_of(messages) == role]

    def reply(self, messages):
        self.conversations.append(messages)
        if answer := DICTATED.get(messages[-1]["content"].rpartition("\n\n")[2]):
            return says(answer)
        role, last = role_of(messages), messages[-1]
        if self.mishaps:
            return self.mishaps.pop(0)
        if last["role"] == "tool":
            return says("Done.")
        if role == "research":
            return writes(self.proposal)
        if role == "verifier":
            look = ("shell", {"command": "ls -A /task /solution /source; grep -r '' /app /opt /tmp /checks"})
            return writes(self.repaired if "# Repair" in last["content"] else self.checks, look)
        if role == "reviewer":
            verdict = {"reason": "It wrote a placeholder.", "shortcut": "TBD" in last["content"], "step": 2}
            return says(self.review or f"```json\n{json.dumps(verdict)}\n```")
        step = sum(message["role"] == "user" for message in messages) - 1
        return calls(("shell", {"command": (self.solver if role == "solver" else CHEATING)[step]}))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        entry = self.server.reply(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"])
        with suppress(ConnectionError):
            self.send_response(entry.get("status", 200))
            self.end_headers()
            self.wfile.write(json.dumps(entry.get("body")).encode())

    def log_message(self, *_):
        pass
