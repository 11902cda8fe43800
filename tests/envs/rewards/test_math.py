"""The `math` reward on the ways in which models write answers, and on the wrong verdicts reported of math-verify."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from temper.envs.rewards import grader
from temper.envs.rewards.builtin import math, regex

# A reply, an answer that it gives, and answers that it does not give.
CASES = [
    ("Final Answer: **3/4**", "3/4", "3", "4"),
    ("**Final Answer:** 3/4", "0.75", "3"),
    ("**Answer: 3/4**", r"\frac{3}{4}", "3"),
    ("The answer is *3/4*.", "3/4", "3"),
    ("The answer is `3/4`.", "3/4", "3"),
    ("The answer is __12__.", "12", "1"),
    ("437 + 2*234 = 905\n\nSo answer is consistent.\n\n✅ Final Answer: **73**", "73", "234", "905"),
    ("### Final Answer\n\n**42** apples in 3 bags", "42", "3"),
    ("**Final Answer**\n$$\n\\frac{1}{2}\n$$", "0.5", "2"),
    ("So she earns **$18** in 1 day.", "18", "1"),
    ("**Step 3:** She has 18 left.", "18", "3"),
    ("Let $x$ be the price. Then $x = 3 + 4$, so she pays 14 dollars.", "14", "7"),
    ("It costs $5 and then $7, which makes $12.", "12", "5", "7"),
    ("She pays $18 (9 eggs at $2).", "18", "2"),
    ("The answer is 18 (9 * 2).", "18", "324"),
    ("The answer is 5, since 5 + 3 = 8.", "5", "8"),
    ("The answer is 9 eggs * $2 = $18.", "18", "9"),
    ("The answer is 12. No, wait. The answer is 13.", "13", "12"),
    ("The answer is 18!", "18", "1"),
    ("The answer is -$5.", "-5", "5"),
    (r"The answer is \$1,250.50.", "1250.5", "1250"),
    (r"The total is \(\$18\).", "18", "1"),
    ("<answer>3/4</answer> That took 2 steps.", "3/4", "2", "3"),
    ('{"answer": 18, "steps": 3}', "18", "3"),
    ("答案是42。", "42", "4"),
    ("答案\N{FULLWIDTH COLON}42", "42", "4"),
    ("The answer is \N{MINUS SIGN}3.", "-3", "3"),
    ("The answer is 2√3.", r"\sqrt{12}", "2", "3"),
    ("The answer is 4*sqrt(2).", r"4\sqrt{2}", "4", "2"),
    (r"$4\sqrt(2)$", r"\sqrt{32}", "4"),
    (r"The answer is 2\sqrt{3}.", r"2\sqrt{3}", "2"),
    (r"The answer is \dfrac{9}{7}", "9/7", "9"),
    ("The area is 9π.", r"9\pi", "9"),
    ("The answer is pi/2.", r"\frac{\pi}{2}", "2"),
    ("The answer is x² + 1.", "1+x^2", "1"),
    ("The answer is 2^10.", "1024", "2", "0"),
    ("The answer is 2**10.", "1024", "2"),
    ("The answer is 3x + 2.", "2+3x", "3", "2"),
    ("The answer is a+b.", "b+a", "a"),
    ("The answer is 2 1/4.", "9/4", "2", "1", "1/2"),
    ("The answer is 2½ cups.", "2.5", "2"),
    (r"\boxed{2\frac{1}{2}}", "2.5", "1"),
    (r"\boxed{-1\frac{1}{2}}", "-1.5", "-0.5"),
    ("The answer is 1e-7.", "0.0000001", "1", "0", "0.0000002"),
    ("The answer is 6.02 \N{MULTIPLICATION SIGN} 10^23.", "602000000000000000000000", "6.02"),
    (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", r"\frac{1}{2^{98}}", "0"),
    (r"\boxed{\frac{1}{2004!}}", r"\frac{1}{2004!}", r"\frac{1}{2006!}"),
    (r"\boxed{(1, 0.0000001)}", "(1, 0.00000010)", "(1, 0.0000002)"),
    (r"\boxed{10^{60}+1}", "1+10^{60}", "10^{60}"),
    ("0.333333", "1/3", "0.3333"),
    (r"\boxed{0.\overline{3}}", "1/3", "0.3"),
    (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", "0.7"),
    (r"\boxed{\sqrt{3+2\sqrt{2}}}", r"1+\sqrt{2}", "2.414"),
    (r"The answer is 10/3 ≈ 3.33.", "10/3", "10"),
    (r"The answer is 10/3 ≈ 3.33.", "3.33", "3"),
    ("The answer is 12.5%.", "12.5", "12", "0.125%"),
    (r"\boxed{12.5\%}", "1/8", "1250"),
    ("It is 25 percent.", r"25\%", "2.5"),
    ("The answer is 25.", "25%", "0.25%"),
    ("The answer is 1.5 million dollars.", "1500000", "1500"),
    (r"\boxed{1{,}000}", "1000", "1"),
    (r"\boxed{10,\!000}", "10000", "10"),
    (r"\boxed{1\,000}", "1000", "0"),
    (r"\boxed{\$1,000}", "1000", "1"),
    (r"\boxed{18 \text{ dollars}}", "18", "1"),
    (r"\boxed{\text{18 dollars}}", "18", "1"),
    (r"\boxed{\textbf{18}}", "18", "1"),
    (r"\boxed{12\,\text{cm}^2}", "12", "144"),
    ("The answer is 12 cm².", r"12 \text{ cm}^2", "2"),
    ("The area is 12 cm².", "12", "2"),
    ("It weighs 5kg.", "5", "6"),
    ("It goes at 5 m/s.", "5", "6"),
    ("The angle is 30°.", r"30^\circ", "3"),
    (r"\boxed{30^{\circ}}", "30", "3"),
    (r"\boxed{2t}", "t+t", "2"),
    (r"\boxed{2}", "2.0", "2t", "2m", "2ab"),
    (r"\boxed{3 \text{ or more}}", r"3 \text{ or more}", "3"),
    ("The answer is 3 or 4.", "4, 3", "3", "4"),
    (r"\boxed{3} or \boxed{4}", "3, 4", "3", "4"),
    (r"\boxed{3} \boxed{4}", "4", "3"),
    (r"I got \boxed{3}, but that is wrong, and so it is \boxed{4}.", "4", "3"),
    (r"\boxed{840}, so **Final Answer** \boxed{840}", "840", "840840"),
    (r"\boxed{004}", "4", "40"),
    (r"\boxed{3}. That was a slip. The final answer is 4.", "4", "3"),
    (r"\boxed{18}. Put the final answer in \boxed{}.", "18", "1"),
    (r"$\boxed 7$", "7", "1"),
    ("1728", "1728", "1331 and 1728"),
    ("The answers are 1728 and 1331.", "1331 and 1728", "1331"),
    ("So $x = 2$ or $x = 3$.", "2, 3", "3"),
    (r"\boxed{\pm 2021}", "2021, -2021", "2021"),
    (r"\boxed{1 \pm \sqrt{2}}", r"1-\sqrt{2}, 1+\sqrt{2}", r"1+\sqrt{2}"),
    (r"\boxed{n=1, 2, 3}", "n=1,2,3", "n=2, 3, 4"),
    (r"\boxed{D = (0, 1.5)}", "D = (0, 3/2)", "D = (0, 1)"),
    (r"\boxed{21, 36, and 82}", "21, 36, 82", r"19, 46, \text{ and } 82"),
    (r"\boxed{1 + \frac{1}{\mathrm{e}}}", "1+e^{-1}", r"1 - \frac{1}{\mathrm{e}}"),
    (r"\boxed{1, 2, \ldots}", r"1,2,\ldots", "1, 2"),
    ("The answer is (3, -1).", r"\left( 3, -1 \right)", "(-1, 3)", "3"),
    (r"The answer is (3, \frac{2\pi}{3})", r"(3, 2\pi/3)", r"\left( 3, \frac{\pi}{2} \right)"),
    ("The answer is [0, ∞).", r"[0, \infty)", r"(0, \infty)", "0"),
    ("3x + 4y + 14=0", "4y+3x=-14", "3*x-1*y+13=0"),
    ("The answer is 2:30 pm.", r"2:30 \text{ p.m.}", "1:15", "2:30 am", "2"),
    (r"\boxed{1:00}", "1:00", "12:00"),
    ("The ratio is 3:4.", "3/4", "4"),
    (r"\boxed{101_2}", "101_{2}", "101_3"),
    ("The answer is (B).", "B", "A"),
    ("Answer: **B**", r"\text{(B)}", "C"),
    (r"\boxed{\textbf{(C) } 12}", "C", "B"),
    ("The answer is Evelyn.", r"\text{Evelyn}", "Carla"),
    (r"\boxed{R-r}", "-r+R", "r-R", "0"),
    ("So 12/20 x 100% = 60% of them stay.", "60", "100"),
    ("She has 762 M&M's.", "762", "7"),
    ("She buys 5 T-shirts.", "5", "6"),
    ("That leaves 16 people who back horse #12", "16", "12", "2"),
    (r"\boxed{x \in [-2, 7]}", "[-2,7]", "(-2,7)"),
    (r"\boxed{(1, 2)}", "1 < x < 2", r"1 \le x < 2"),
    (r"\boxed{x \geq 3}", r"3 \le x", "3"),
    (r"\boxed{x = 5}", "5", "y = 5"),
    (r"\boxed{5}", "x=5", "x=6"),
    (r"\boxed{\sec^2(y)}", r"\tan^2(y)+1", r"\tan^2(y)"),
    (r"\boxed{\log_2 8}", "3", "8"),
    (r"\boxed{\binom{5}{2}}", "10", "5"),
    (r"\boxed{\frac34}", r"\tfrac{3}{4}", "34"),
    (r"\boxed{(-\infty, 0) \cup (1, \infty)}", r"(1,\infty)\cup(-\infty,0)", r"(1, \infty)"),
    (r"\boxed{\{1, 2\}}", r"\{2,1\}", "1"),
    (r"\boxed{(1,250)}", "(1, 250)", "1250"),
    (r"\boxed{\sin 30^\circ}", r"\sin(30^{\circ})", "30"),
    (r"\boxed{y = 2x + 1}", "2x+1", "1"),
    (r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
    (r"\boxed{5!}", "120", "5"),
    ("1. Add them.\n2. Halve that.\n\n- Total: 14 apples", "14", "-14", "2"),
    ("She is 5-years-old.", "5", "-5"),
    ("The answer is: \n\\[ 42 \\]\nI hope that helps with all 3 parts.", "42", "3"),
    ("To find the answer, the first step is to add 3 and 4. That gives 7.", "7", "3"),
    ("Answer:\nFirst, she has 16 eggs.\nThen she sells 9.\nShe makes $18.", "18", "16"),
    ("Answer: Tom starts with 5 apples and eats 2. So he has 3 left.", "3", "5"),
    ("Answer: 18\nExplanation: 9 eggs at 2 each.", "18", "2"),
    ("The answer is equal to 5. It took 2 steps.", "5", "2"),
    (r"\boxed{100 \approx 101}", "101", "100"),
    (r"\boxed{x=2 \text{ or } x=3}", "2, 3", "3"),
    (r"\boxed{3+4i}", "4i+3", "3-4i"),
    (r"\boxed{\infty}", r"\infty", r"-\infty", "0"),
]


@pytest.fixture(scope="module")
def grade():
    return math()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:40])
def test_a_reply_gives_its_answer_and_no_other(grade, case):
    reply, *answers = case
    assert [grade(reply, answer) for answer in answers] == [1] + [0] * (len(answers) - 1)


@pytest.mark.parametrize("reply", [r"So 18. \boxed{18", r"It may be 18. \boxed{?!}", r"18 \boxed{\text{unknown}}"])
def test_the_working_does_not_stand_in_for_an_answer_that_cannot_be_read(grade, reply):
    assert grade(reply, "18") == 0


@pytest.mark.parametrize(
    "echo",
    ["65 - 27", "19+19", "19 * 2", r"19 \times 2", "76 / 2", r"76 \div 2", r"\frac{76}{2}", "(20 - 1) * 2", "40 + -2"],
)
def test_repeating_an_arithmetic_question_does_not_answer_it(grade, echo):
    for frame in ("I must find {}.", "The answer is {}.", r"\boxed{{{}}}"):
        assert grade(frame.format(echo), "38") == 0
        assert grade(frame.format(f"{echo} = 38"), "38") == grade(frame.format(f"38 = {echo}"), "38") == 1


@pytest.mark.parametrize(
    ("echo", "answer"),
    [
        ("7.5 / 3", "2.5"),
        ("10 ÷ 4", "2.5"),
        ("76/2", "38.0"),
        ("1/2 + 1/3", "5/6"),
        (r"\frac{1}{2} + \frac{1}{3}", r"\frac{5}{6}"),
        ("65 - 27", r"38\%"),
        ("34 + sqrt(16)", "38"),
        ("0.25 + .25", ".5"),
        ("65 - 27 = 65 - 27", "38"),
    ],
)
def test_arithmetic_answers_no_plain_number_of_any_kind(grade, echo, answer):
    assert grade(rf"\boxed{{{echo}}}", answer) == 0


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"\boxed{3.8 \times 10^{3}}", "3800"),
        ("It is 3/8.", "0.375"),
        (r"\boxed{2^{10}}", "1024"),
        ("38 km/h", "38"),
        (r"\boxed{\sqrt{2}+1}", "2.414214"),
        ("2/4", "2/4"),
    ],
)
def test_another_way_to_write_a_number_is_no_arithmetic(grade, reply, answer):
    assert grade(reply, answer) == 1


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.fractions(-10_000, 10_000, max_denominator=50),
    st.sampled_from(["{}", "**{}**", "${}$", r"\({}\)", r"$\boxed{{{}}}$", "`{}`"]),
    st.sampled_from(["{}", "7 * 3 = 21\nFinal Answer: {}", "After 2 steps we get {}.", "#### {}", "It is {} units."]),
)
def test_style_changes_no_verdict(grade, value, style, frame):
    reply = frame.format(style.format(value))
    for other in {value, -value, value + 1, Fraction(value.numerator), Fraction(value.denominator)}:
        assert grade(reply, rf"\frac{{{other.numerator}}}{{{other.denominator}}}") == (other == value)


def test_a_reply_that_computes_without_end_gets_0_and_a_warning(grade, monkeypatch, caplog):
    monkeypatch.setattr(grader, "CPU_SECONDS", 0.2)
    assert grade(r"\boxed{9^{9^{9}}}", "18") == regex(r"^(a+)+$")("a" * 60 + "b", "a") == 0
    assert caplog.text.count("CPU time") == 2


def test_time_spent_waiting_for_the_cpu_changes_no_reward():
    code = """
import os, signal
from temper.envs.rewards import builtin, grader, math_compare
grader.CPU_SECONDS, grade, verify = 1, builtin.math(), math_compare.verify
math_compare.verify = lambda *given, **options: (os.kill(os.getpid(), signal.SIGSTOP), verify(*given, **options))[1]
signal.alarm = None
print(grade("x + 1", "1 + x"))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as worker:
        os.waitpid(worker.pid, os.WUNTRACED)
        time.sleep(1.2)
        worker.send_signal(signal.SIGCONT)
        assert worker.stdout.read() == "1.0\n"


def test_it_works_off_the_main_thread(grade):
    with ThreadPoolExecutor() as threads:
        assert threads.submit(grade, "It is 1/2.", "0.5").result() == 1
