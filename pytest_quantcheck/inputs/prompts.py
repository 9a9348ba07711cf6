"""The prompts that generation is compared on."""

from pytest_quantcheck.common.errors import CorpusError
from pytest_quantcheck.common.files import read_text
from pytest_quantcheck.inputs.locations import Location

MAX_PROMPTS_BYTES = 16 << 20

# Model-written. Most ask for little, so that a healthy model gets to end its turn.
DEFAULT_PROMPTS = (
    "What is the capital of Japan?",
    "Name three fruits that are yellow.",
    "What is 17 plus 26?",
    "Translate into French: The train leaves at noon.",
    "In one sentence, why does ice float on water?",
    "Give the opposite of the word 'generous'.",
    "Write a Python function that returns the square of a number.",
    "Correct the grammar: She don't like going to the market on Sundays.",
    "Is a whale a fish or a mammal?",
    "Write a JSON object with the keys name and age, for Mira, who is 31.",
    "Shorten this: The meeting, which we had planned for Monday, has now been moved to Thursday.",
    "¿Cuál es el planeta más grande del sistema solar?",
    "List the days of the week, starting with Monday.",
    "Describe how to make a cup of tea, step by step.",
    "Write a short story about a lighthouse keeper who finds a map.",
)


def read_prompts(given: Location | list[str] | None) -> list[str]:
    """A file holds one prompt a line."""
    if not isinstance(given, Location):
        return list(given or DEFAULT_PROMPTS)
    lines = read_text(given.path, MAX_PROMPTS_BYTES, CorpusError).split("\n")
    if prompts := [line.strip() for line in lines if line.strip()]:
        return prompts
    raise CorpusError(f"{given.path} holds no prompt. Write one on each line.")
