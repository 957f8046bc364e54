"""Made-up questions about Trilemma's docs. The shares below are assumptions, and decide how often the cache hits."""

import random
import re

from studies.tools import DOCS

REPEATED_SHARE = 0.15
REWORDED_SHARE = 0.05
HARD_SHARE = 0.5  # these ask why, which routes them to the large model
EMAIL_SHARE = 0.05  # these hold an address for the rules to redact


def make_questions(count: int, seed: int, output_tokens: tuple[int, int]) -> list[dict]:
    """Returns the rows of a prompt file.

    A question that is asked again keeps its `max_tokens`, which is part of the cache's key.
    """
    rng = random.Random(seed)
    pages = [page for page in sorted(DOCS.rglob("*.md")) if not page.name.startswith("study-")]
    text = " ".join(page.read_text() for page in pages)
    phrases = sorted(set(re.findall(r"\b(?:[a-z]+ ){4}[a-z]{3,}\b", text)))

    questions: list[dict] = []
    for phrase in rng.sample(phrases, count):
        chance = rng.random() if questions else 1.0
        if chance < REPEATED_SHARE:
            questions.append(rng.choice(questions[-100:]))
        elif chance < REPEATED_SHARE + REWORDED_SHARE:
            earlier = rng.choice(questions[-100:])
            questions.append(earlier | {"prompt": f"Tell me: {earlier['prompt']}"})
        else:
            questions.append(_new_question(phrase, rng, output_tokens))
    return questions


def _new_question(phrase: str, rng: random.Random, output_tokens: tuple[int, int]) -> dict:
    question_word = "Why" if rng.random() < HARD_SHARE else "Where"
    prompt = f"{question_word} does the manual say that {phrase}?"
    if rng.random() < EMAIL_SHARE:
        prompt += " Write to me@example.com."
    return {"prompt": prompt, "max_tokens": rng.randint(*output_tokens)}
