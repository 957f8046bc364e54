"""Made-up questions about these docs. The shares are assumptions, and decide how often the cache hits."""

import random
import re

from studies.tools import DOCS

REPEATED, REWORDED, HARD, WITH_AN_ADDRESS = 0.15, 0.05, 0.5, 0.05


def questions(count: int, seed: int, lengths: tuple[int, int]) -> list[dict]:
    """One that is asked again keeps its limit on output, which is part of the cache's key."""
    draw, asked = random.Random(seed), []
    text = " ".join(own.read_text() for own in sorted(DOCS.glob("*.md")) if not own.name.startswith("study-"))
    phrases = sorted(set(re.findall(r"\b(?:[a-z]+ ){4}[a-z]{3,}\b", text)))
    for phrase in draw.sample(phrases, count):
        if asked and (chance := draw.random()) < REPEATED + REWORDED:
            earlier = draw.choice(asked[-100:])
            asked.append(earlier if chance < REPEATED else earlier | {"prompt": f"Tell me: {earlier['prompt']}"})
            continue
        opening = "Why does the manual say" if draw.random() < HARD else "Where does the manual say"
        prompt = f"{opening} that {phrase}?" + " Write to me@example.com." * (draw.random() < WITH_AN_ADDRESS)
        asked.append({"prompt": prompt, "max_tokens": draw.randint(*lengths)})
    return asked
