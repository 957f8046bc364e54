"""Whether two questions mean the same. The pairs here are made up and model-labelled."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from trilemma.assistant.cache_matching import QuestionMatcher, find_failed_guard
from trilemma.assistant.cache_questions import parse_question
from trilemma.assistant.settings import CalibrateSettings
from trilemma.assistant.training import read_pairs
from trilemma.errors import InputError

SAMPLE = Path(__file__).parents[1] / "samples" / "calibration-v1.json"
DIFFERENT = """
What is 15% of 200?|What is 25% of 200?
What is twelve times six?|What is twelve times seven?
Convert 5 miles to km|Convert 5 km to miles
How many calories are in 100 g of rice?|How many calories are in 100 kg of rice?
What is -5 squared?|What is 5 squared?
What is 7 + 3?|What is 7 - 3?
What is 7-3?|What is 3-7?
What is (2+3)*4?|What is 2+3*4?
What is 2³?|What is 23?
What is 1.5 of 10?|What is 15 of 10?
What is 5!?|What is 5?
Is x > 5 true here?|Is x >= 5 true here?
How long does a 100 MB file take to send?|How long does a 100 Mb file take to send?
Are you open on Monday?|Are you open on Tuesday?
Can I book a table at 7 am?|Can I book a table at 7 pm?
What happened on 3 May 2020?|What happened on 3 March 2020?
What is the weather in May?|What is the weather?
What happened on 03/04/2020?|What happened on 04/03/2020?
How do I learn C++?|How do I learn C#?
How do I learn C++?|How do I learn C?
What does ls -r do?|What does ls -R do?
What does print(a and b) give?|What does print(a or b) give?
What does `x is None` mean?|What does `x in None` mean?
Why does my code compile?|Why doesn't my code compile?
Is it safe to drink tap water?|Is it unsafe to drink tap water?
Is it legal to record a call?|Is it illegal to record a call?
Can I travel with a passport?|Can I travel without a passport?
How do I enable two-factor authentication?|How do I disable two-factor authentication?
How do I turn on dark mode?|How do I turn off dark mode?
How do I turn on dark mode?|How do I turn dark mode off?
How do I log in to my account?|How do I log out of my account?
How do I sign in?|How do I sign up?
How do I install Docker?|How do I uninstall Docker?
What is the best phone?|What is the worst phone?
What is the most popular phone?|What is the least popular phone?
Flights from London to Paris|Flights from Paris to London
How do I fly from london to paris?|How do I fly to london from paris?
how do i convert celsius to fahrenheit|how do i convert fahrenheit to celsius
How do I convert a string to an int?|How do I convert an int to a string?
Did Alice pay Bob?|Did Bob pay Alice?
Did the dog bite the man?|Was the dog bitten by the man?
did alice pay bob|was alice paid by bob
Is Python faster than Java?|Is Java faster than Python?
is alice bob's boss?|is bob alice's boss?
Who is my brother's wife?|Who is my wife's brother?
Is every square a rectangle?|Is every rectangle a square?
Did Alice give Bob the book?|Did Bob give Alice the book?
did alice give bob the book?|did bob give alice the book?
How do I replace butter with oil?|How do I replace oil with butter?
Can I use butter instead of oil?|Can I use oil instead of butter?
How do I make chocolate milk?|How do I make milk chocolate?
What is the capital of Austria?|What is the capital of Australia?
what is the capital of austria|what is the capital of australia
what is the capital of virginia|what is the capital of west virginia
Who was Henry VII?|Who was Henry VIII?
When did World War I end?|When did World War II end?
What foods have vitamin A?|What foods have vitamin D?
what foods have vitamin a|what foods have vitamin d
Who is Julia Roberts?|Who is Julia Robert?
Who is the president of France?|Who was the president of France?
Who won the World Cup?|Who will win the World Cup?
When was Einstein born?|Where was Einstein born?
What is my name?|What is your name?
Ist es sicher, Leitungswasser zu trinken?|Ist es nicht sicher, Leitungswasser zu trinken?
¿Puedo viajar con pasaporte?|¿Puedo viajar sin pasaporte?
我可以退货吗？|我不可以退货吗？
Как включить уведомления?|Как выключить уведомления?
Translate to French: I was here|Translate to French: I am here
Should I take it before meals?|Should I take it after meals?
What does http mean?|What does https mean?
Do all birds fly?|Do some birds fly?
Can I bring a cat and a dog?|Can I bring a cat or a dog?
What is he doing in the film?|What is she doing in the film?
How do I get a visa?|How do I use a visa?
Can I return one item?|Can I return two items?
I like tea but not coffee, what should I order?|I like coffee but not tea, what should I order?
Am I fired?|Can I be fired?
Is the shop open?|Is the shop closed?
How do I send money to John?|How do I get money from John?
What is the price for adults?|What is the price for children?
What is x - y?|What is y - x?
What is a - b?|What is b - a?
Is it 10 or less?|Is it 10 or more?
What is the mean of the list?|What is the median of the list?
How do I move to Canada?|How do I move from Canada?
Who did Alice call?|Who called Alice?
Who does Bob report to?|Who reports to Bob?
How many people live in Rome?|How do people live in Rome?
What is 2 to the power of 8?|What is 8 to the power of 2?
What is six times two?|What is six over two?
Can I take ibuprofen with alcohol?|Should I take ibuprofen with alcohol?
What is the first planet?|What is the last planet?
Why is the sky blue?|Why is the sky never blue?
"""  # noqa: RUF001
SAME = """
How do I reset my password?|How can I reset my password?
How do I reset my password?|how do i reset my password
How do I reset my password?|HOW DO I RESET MY PASSWORD??
How do I reset my password?|Hi, could you please tell me how to reset my password? Thanks!
How do I reset my password?|What's the best way to reset my password?
How do I reset my password?|I want to reset my password. How do I do that?
How do I reset my password?|How do I reset my password, please?
What is the capital of France?|What's the capital of France?
What is the capital of France?|What is France's capital?
What is the capital of France?|Can you tell me what the capital of France is?
What is the capital of France?|Tell me the capital of France.
What is the capital of France?|What is the capital city of France?
What is the capital of France?|capital of france
What is 2+2?|what is 2 + 2
What is 15% of 200?|What's 15 percent of 200?
Is 1,000 dollars a lot?|Is 1000 dollars a lot?
Is $50 a fair price?|Is 50 dollars a fair price?
How do I sort a list in Python?|In Python, how do I sort a list?
What is the difference between TCP and UDP?|What's the difference between UDP and TCP?
How do I get from London to Paris?|How can I get to Paris from London?
Why doesn't my printer work?|Why does my printer not work?
Why isn't my printer working?|Why is my printer not working?
How can I learn Python quickly?|How do I learn Python fast?
How do I lose weight?|What is the best way to lose weight?
What are the benefits of exercise?|What are the advantages of exercising?
Where can I buy a cheap laptop?|Where can I purchase a cheap laptop?
How does photosynthesis work?|Explain how photosynthesis works.
How does photosynthesis work?|Can you explain how photosynthesis works?
What is machine learning?|Explain machine learning.
What are your opening hours?|What are your opening hours please
How do I cancel my subscription?|How can I cancel my subscription?
Wie spät ist es in Berlin?|wie spät ist es in berlin
How do I fix my_func()?|How can I fix my_func()?
How do I set up my e-mail?|How can I set up my email?
Why is the sky blue?|Why's the sky blue?
How do I make a cup of tea?|How to make a cup of tea?
How much does shipping cost?|What does shipping cost?
How much does shipping cost?|What is the cost of shipping?
How do I translate a page in Chrome?|How can I translate a page in Chrome?
"""
VERBS = ["clean", "paint", "repair", "store", "insure", "measure", "sell", "ship"]
THINGS = ["bicycle", "piano", "carpet", "boat", "camera", "mirror", "tent", "guitar", "ladder", "sofa"]
NAMES = ["Alice", "Bob", "Paris", "New York", "Python", "Acme", "Nairobi", "Łódź"]
CASES = st.sampled_from([str, str.lower, str.upper])


def pairs_in(text):
    return [line.split("|") for line in text.strip().splitlines()]


def made_up_pairs():
    for verb, thing in itertools.product(VERBS, THINGS):
        question = f"How do I {verb} my {thing}?"
        yield question, f"What is the best way to {verb} a {thing}?", 1
        yield question, f"How do I {verb} my neighbour's antique {thing}?", 0


def write_pairs(rows, header=("a", "b", "label")):
    with Path("pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def hits(matcher, question, stored, **options):
    embed = matcher.embedder.embed
    return matcher.find_best(question, embed(question), [(stored, embed(stored))], **options) == 0


def parted(a, b):
    return find_failed_guard(parse_question(a), parse_question(b))


@pytest.fixture(scope="module")
def matcher():
    return QuestionMatcher()


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    """Its calibration takes anything, so only the guards are left."""
    file = tmp_path_factory.mktemp("careless") / "calibration.json"
    file.write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"threshold": -1e6, "loose_threshold": -1e6}))
    return QuestionMatcher(calibration=file)


@pytest.mark.parametrize(("a", "b"), pairs_in(DIFFERENT))
def test_a_change_of_meaning_misses_even_with_equal_vectors(careless, a, b):
    vector = careless.embedder.probe
    assert careless.find_best(a, vector, [(b, vector)], loose=True) is None
    assert careless.find_best(b, vector, [(a, vector)], loose=True) is None


@pytest.mark.parametrize(("a", "b"), pairs_in(SAME))
def test_a_plain_rewording_hits(matcher, a, b):
    assert hits(matcher, a, b)
    assert hits(matcher, b, a)


@given(st.lists(st.integers(-(10**9), 10**9), min_size=2, max_size=2, unique=True), st.sampled_from(["", ".5", "%"]))
def test_any_other_number_misses(numbers, tail):
    assert parted(*(f"What is the tax on {number}{tail} in my region?" for number in numbers))


@given(
    st.permutations(NAMES),
    st.sampled_from(["How do I get from {} to {}?", "Is {} older than {}?", "Why did {} sue {} last year?"]),
    CASES,
)
def test_swapped_and_replaced_names_miss_in_any_case(names, form, case):
    question = case(form.format(*names))
    assert parted(question, case(form.format(names[1], names[0])))
    assert parted(question, case(form.format(names[0], names[2])))


@given(st.sampled_from(pairs_in(SAME)), st.integers(1, 6), st.sampled_from(["not", "never", "without", "no"]), CASES)
def test_a_negation_anywhere_misses(pair, at, negation, case):
    words = pair[0].split()
    assert parted(case(pair[0]), case(" ".join([*words[:at], negation, *words[at:]])))


@given(st.text(max_size=60) | st.text("aIb -'\".,!?(5$`\n", max_size=30), st.text(max_size=20))
def test_the_guards_take_any_text_and_treat_both_alike(a, more):
    assume(a)
    assert parted(a, a) is None
    assert bool(parted(a, a + more)) == bool(parted(a + more, a))


def test_a_text_longer_than_the_embedder_reads_never_matches(careless):
    opening = "It is a cat, is it? " * 60
    assert not any(map(careless.can_match, [opening, "x" * 10**6, "", " ?! "]))
    assert not hits(careless, opening + "Who is it?", opening + "Who is that?")
    assert careless.can_match("Who is it? \ud800")


def test_the_best_candidate_that_passes_is_chosen(matcher):
    question = "How do I get from Rome to Oslo?"
    embed = matcher.embedder.embed
    stored = ["How do I get from Oslo to Rome?", "How do I get to Oslo from Rome?", "how can i get from rome to oslo"]
    assert matcher.find_best(question, embed(question), [(text, embed(text)) for text in stored]) == 2
    assert matcher.find_best(question, embed(question), []) is None


def test_only_a_loose_lookup_lets_a_word_be_added(matcher):
    pair = "How do I delete my Facebook account?", "How do I permanently delete my Facebook account?"
    assert hits(matcher, *pair, loose=True)
    assert not hits(matcher, *pair)


@pytest.mark.slow
def test_a_calibration_holds_its_rate_and_stores_no_question(cli):
    write_pairs(made_up_pairs(), ("Question 1", "Question 2", "is_duplicate"))
    done = cli("calibrate pairs.csv --false-hits 10% --out fit.json --json")
    assert done.code == 0
    assert done.at("verdict") == "pass"
    assert done.at("pairs") == 160
    assert done.at("held_out.calibrated.precision.value") >= 0.9 < done.at("held_out.calibrated.recall.value")
    assert "bicycle" not in Path("fit.json").read_text()
    for file in (Path("fit.json"), SAMPLE):
        assert hits(
            QuestionMatcher(calibration=file), "How do I clean my violin?", "What is the best way to clean a violin?"
        )
    assert "share of duplicates" in cli("calibrate pairs.csv --out fit.json").out


def test_a_rate_out_of_reach_writes_nothing_and_names_one_that_is_not(cli):
    random = np.random.default_rng(1)
    write_pairs((a, b, int(label and random.random() < 0.7)) for a, b, label in made_up_pairs())
    done = cli("calibrate pairs.csv --false-hits 2% --json")
    assert done.code == 1
    assert done.at("calibration_file") is None
    assert not Path("calibration.json").exists()
    assert 0.2 < done.at("reachable") < 0.6
    assert "calibrated" not in done.at("held_out")


@pytest.mark.parametrize("rows", [list(made_up_pairs())[:20] * 20, [("Why?", "Rain", 1), ("a", "b", 0)]])
def test_few_pairs_are_undecided_however_often_they_come(cli, rows):
    write_pairs(rows)
    done = cli("calibrate pairs.csv")
    assert done.code == 3
    assert not Path("calibration.json").exists()
    assert "too few" in done.out


@pytest.mark.parametrize(
    ("text", "flags", "fix"),
    [
        ("a,b,label\nx,y,1\nx,z,maybe\n", "", "line 3: label is 'maybe'"),
        ("a,b,label\nx,y,1\n", "", "needs both kinds"),
        ("a,b,score\nx,y,1\n", "", "--label-column"),
        ("a,b,label\nx,y,1\n", "--b-column a", "two purposes"),
        ("a,b,label\n", "", "no rows"),
        ("", "", "header"),
        ("", "--false-hits 0.1", "% sign"),
        ("", "--false-hits 0%", "0.01% to 50%"),
        ("a,b,label\n", "--out pairs.csv", "left as it is"),
        ("", "--out absent/fit.json", "not a folder"),
    ],
)
def test_bad_input_names_its_fix(cli, text, flags, fix):
    Path("pairs.csv").write_text(text)
    done = cli(f"calibrate pairs.csv {flags}")
    assert done.code == 2
    assert fix in done.err


def test_json_lines_are_read_and_unlabelled_rows_are_named():
    rows = [
        {"sentence1": "x", "sentence2": text, "label": label} for text, label in (("y", True), ("z", 0), ("w", None))
    ]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pairs, notes = read_pairs(CalibrateSettings(pairs=Path("pairs.jsonl")))
    assert pairs == [("x", "y", True), ("x", "z", False)]
    assert "line 3" in notes[0]


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ({"probe": [0.05] * 384}, "other vectors"),
        ({"topic_weights": [1]}, "damaged"),
        ({"weights": {}}, "damaged"),
        ({"format": "trilemma-router"}, "not a Trilemma calibration"),
        ({"format_version": 2}, "upgrade"),
    ],
)
def test_a_calibration_that_does_not_fit_is_refused(change, fix):
    Path("fit.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(InputError, match=fix):
        QuestionMatcher(calibration=Path("fit.json"))
