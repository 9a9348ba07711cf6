"""A quant that is made from the baseline on first use, and cached."""

from pathlib import Path

from pytest_quantcheck.common.files import replacing
from pytest_quantcheck.common.text import size
from pytest_quantcheck.engine.quantize import quantize
from pytest_quantcheck.inputs.model_file import ModelFile, hash_model
from pytest_quantcheck.inputs.naming import nominal_bits
from pytest_quantcheck.inputs.recipe import Recipe
from pytest_quantcheck.project.source import Source


class RecipeSource(Source):
    is_at_hand = False

    def __init__(self, baseline: Source, recipe: Recipe) -> None:
        assert recipe.type
        super().__init__(baseline.runtime, Path(f"{recipe.type}.gguf"), f"recipe:{recipe.type}")
        self._baseline, self._type = baseline, recipe.type

    def locate(self) -> Path:
        cache = self.runtime.cache
        folder = cache.folder("quant", self._baseline.sha256, self._type, self.runtime.build.key)
        target = folder / self.path
        if not self._is_whole(target):
            with cache.filling(folder):
                if not self._is_whole(target):
                    self._make(target)
        return target

    def _is_whole(self, target: Path) -> bool:
        made = self.runtime.cache.recall(target.parent, str)
        if not (made and target.exists()):
            return False
        return made == Source(self.runtime, target, self.label).content_hash()

    def _make(self, target: Path) -> None:
        runtime, baseline = self.runtime, self._baseline
        weights = sum(tensor.weights for tensor in baseline.header.tensors)
        needed = weights * ((nominal_bits(self._type) or 16) + 2) // 8
        doing = f"Quantizing {baseline.label} to {self._type}"
        runtime.cache.require_space(needed, doing)
        with replacing(target) as partial:
            runtime.run_model(
                quantize,
                baseline.file.path,
                partial,
                self._type,
                runtime.threads,
                doing=f"{doing} (about {size(needed)} on disk)",
            )
            baseline.file.require_unchanged()
            made = runtime.run(hash_model, ModelFile.at(partial), doing=f"Hashing {self.label}")
        runtime.cache.keep(target.parent, str, made)
