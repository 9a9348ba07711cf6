"""One quant's greedy output against the baseline's: what `generation` gives."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np

from pytest_quantcheck.common.errors import SettingsError
from pytest_quantcheck.common.files import digest
from pytest_quantcheck.common.metrics import Metric
from pytest_quantcheck.common.text import counted, quoted
from pytest_quantcheck.inputs.prompts import read_prompts
from pytest_quantcheck.measurements.generation import (
    Request,
    generate_each,
    shared_tokens,
    tokenize_prompts,
)
from pytest_quantcheck.measurements.statistics import Estimate
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.measurement import Measurement

_PATIENCE = 2  # A healthy quant may take more words than the baseline to end its turn.
_SHOWN_ANSWERS, _SHOWN_CHARACTERS = 3, 400
_TEXTS = ("prompt", "text", "baseline_text")


@dataclass(frozen=True)
class Answer:
    """What both models made of one prompt."""

    prompt: str
    text: str
    baseline_text: str
    first_divergent_token: int | None  # Counted from 0. None if they never part.
    ends_turn: bool
    baseline_ends_turn: bool

    @property
    def runs_on(self) -> bool:
        return self.baseline_ends_turn and not self.ends_turn


class Generation(Measurement):
    kinds = ("generation",)

    def __init__(self, quant: Quant) -> None:
        super().__init__(quant)
        self.settings = quant.settings.generation
        self.prompts = read_prompts(self.settings.prompts)

    @cached_property
    def answers(self) -> list[Answer]:
        """One per prompt."""
        self._require_comparable()
        most = self.settings.max_tokens
        expected = self._expected
        ended = [bool(output["ends_turn"][-1]) for output in expected]
        found = self._generate(self.quant, [most * _PATIENCE if end else most for end in ended])
        answers = [
            Answer(
                prompt,
                self._text(own),
                self._text(wanted),
                shared_tokens(wanted, own),
                bool(own["ends_turn"][-1]),
                end,
            )
            for prompt, wanted, own, end in zip(self.prompts, expected, found, ended, strict=True)
        ]
        self._note()
        return answers

    @property
    def protocol(self) -> dict[str, object]:
        most = self.settings.max_tokens
        return {
            "text": digest(self._tokens, most)[:12],
            "prompts": len(self.prompts),
            "max_tokens": most,
        }

    def settle(self, limits: Mapping[str, float]) -> tuple[Measurement, Mapping[str, float]]:
        if "ends_turn" in limits and not self._endings:
            raise SettingsError(
                f"ends_turn cannot be judged: the baseline {self.quant.baseline.name} ends no turn "
                f"within {counted(self.settings.max_tokens, 'token')}. Raise `max_tokens` under "
                "[generation], or give prompts with short answers."
            )
        return self, limits

    def evidence(self, failed: Mapping[str, float]) -> str:
        def rank(number: int) -> tuple[bool, int]:
            answer = self.answers[number]
            return not (answer.runs_on and "ends_turn" in failed), self._agreement(answer)

        parted = [i for i, a in enumerate(self.answers) if a.first_divergent_token is not None]
        lines = [
            f"The output leaves the baseline's on {len(parted):,} of "
            f"{counted(len(self.answers), 'prompt')}. The quant ends {sum(self._endings):,} of the "
            f"{counted(len(self._endings), 'turn')} that the baseline ends."
        ]
        for number in sorted(parted, key=rank)[:_SHOWN_ANSWERS]:
            answer = self.answers[number]
            lines.append(f"  Prompt {number + 1}, from token {answer.first_divergent_token}")
            if self._may_quote:
                lines[-1] += f": {quoted(answer.prompt, _SHOWN_CHARACTERS)}"
                texts = answer.baseline_text, answer.text
                ends = answer.baseline_ends_turn, answer.ends_turn
                lines += [
                    f"    {name}: {quoted(text, _SHOWN_CHARACTERS)}{'' if end else ' (goes on)'}"
                    for name, text, end in zip(self._names, texts, ends, strict=True)
                ]
        return "\n".join(lines)

    @property
    def _may_quote(self) -> bool:
        return self.quant.settings.quote_corpus or self.settings.prompts is None

    @property
    def _endings(self) -> list[bool]:
        return [answer.ends_turn for answer in self.answers if answer.baseline_ends_turn]

    @cached_property
    def _tokens(self) -> list[list[int]]:
        return self.quant.baseline.prepare(
            "generation", list[list[int]], tokenize_prompts, self.prompts, self.settings.chat
        )

    @cached_property
    def _expected(self) -> list[np.ndarray]:
        return self._generate(self.quant.baseline, [self.settings.max_tokens] * len(self.prompts))

    def _generate(self, model: Model, most: Sequence[int]) -> list[np.ndarray]:
        requests = list(map(Request, self._tokens, most))
        context = max(map(len, self._tokens)) + _PATIENCE * self.settings.max_tokens
        doing = f"Generating with {model.name}"
        return model.outputs("generation", generate_each, requests, context, doing=doing)

    def _text(self, output: np.ndarray) -> str:
        pieces = self.quant.baseline.source.vocabulary.pieces
        tokens = output["token"][~output["ends_turn"]]
        return b"".join(pieces[t] for t in tokens if t < len(pieces)).decode(errors="replace")

    def _agreement(self, answer: Answer) -> int:
        """An answer that never parts counts in full, however short it is."""
        parts_at = answer.first_divergent_token
        return self.settings.max_tokens if parts_at is None else parts_at

    def _estimate(self, wanted: Metric) -> Estimate:
        if wanted.name == "ends_turn":
            return Estimate(fmean(self._endings) if self._endings else math.nan)
        return Estimate(float(median(map(self._agreement, self.answers))))

    def _recorded(self) -> list[str]:
        return super()._recorded() if self._endings else ["first_divergent_token"]

    def _description(self) -> dict[str, Any]:
        answers = [
            {key: value for key, value in asdict(a).items() if self._may_quote or key not in _TEXTS}
            for a in self.answers
        ]
        return {
            "settings": self.protocol | self.quant.engine.affecting_logits(),
            "tokens": sum(map(len, self._expected)),
            "details": {"answers": answers},
        }
